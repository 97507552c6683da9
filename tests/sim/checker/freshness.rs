//! Invariant 9: the objects are never out of date in silence.

use std::time::Instant;

use control::Control;
use model::objects::{Kind, Object};

use super::lasting;
use crate::World;
use crate::faults::Trouble;
use crate::time::seconds;

#[derive(Default)]
pub struct Freshness {
    /// The states of the proxy and the server that were last compared, and whether they differed.
    compared: Option<((u64, usize, usize), bool)>,
    silently_stale_since: Option<Instant>,
    has_stalled: bool,
}

impl World {
    pub(super) fn check_freshness(&self, control: &Control) {
        let (server, now) = (self.server.borrow(), self.clock.now());
        let state = &mut self.checker.borrow_mut().freshness;
        state.has_stalled |= Kind::WATCHED.into_iter().any(|it| self.has(Trouble::WatchStalls(it)));
        let states = (control.cluster().revision(), server.version(), server.restores);
        state.compared.take_if(|(compared, _)| *compared != states);
        let (_, differs) = *state.compared.get_or_insert_with(|| {
            let held = control.cluster().objects().into_iter().map(Object::into_item);
            let is_current = |it: model::source::Item| {
                server.objects.get(&(it.kind, it.name.clone())) == Some(&it)
            };
            (states, held.len() != server.objects.len() || !held.into_iter().all(is_current))
        });
        let is_silent = differs && control.data_age(now).is_zero();
        let limit = seconds(if state.has_stalled { 300 } else { 30 });
        if lasting(&mut state.silently_stale_since, is_silent, now) > limit {
            self.violate("9: the objects are out of date, and their age is 0");
        }
    }
}
