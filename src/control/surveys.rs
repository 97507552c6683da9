//! Keeps the evidence current: lists a backend when asked to, and the idle one when it changes.

use std::time::{Duration, Instant};

use log::Level;
use model::firewall::{Activity, Fault, Scan, ScanMode, Tables};
use model::settings::Backend;

use super::step::Step;
use super::timers::{self, Patience};
use super::{Evidence, FirewallAction, Timer};

#[derive(Default)]
pub(super) struct Surveys {
    pub evidence: Evidence,
    /// Indexed by [`Backend`].
    backends: [Surveying; 2],
    /// How to list when nobody has said how.
    pub scan_mode: ScanMode,
}

#[derive(Default)]
struct Surveying {
    phase: Listing,
    /// Asked for while a survey ran, which may have been past the change already.
    request: Option<ScanMode>,
    /// The activity that the evidence accounts for. `None` until a survey has succeeded.
    activity: Option<Activity>,
    /// When the last survey ended, and how long it took.
    last: Option<(Instant, Duration)>,
    last_means: ScanMode,
    failure: Option<(Fault, Patience)>,
    /// The last glance's telling activity, and since when it has been so.
    telling: Option<(u64, Instant)>,
}

#[derive(Clone, Copy, Default)]
enum Listing {
    #[default]
    Current,
    /// Someone waits for it.
    Requested(ScanMode),
    Due(Instant),
    Running(Instant, ScanMode),
}

impl Surveys {
    pub fn request_both(&mut self, scan_mode: ScanMode) {
        Backend::BOTH.into_iter().for_each(|backend| self.request_by(backend, scan_mode));
    }

    pub fn request(&mut self, backend: Backend) {
        self.request_by(backend, self.scan_mode);
    }

    fn request_by(&mut self, backend: Backend, scan_mode: ScanMode) {
        let surveying = &mut self.backends[backend as usize];
        match surveying.phase {
            Listing::Running(..) => surveying.request = Some(scan_mode),
            _ => surveying.phase = Listing::Requested(scan_mode),
        }
    }

    pub fn is_busy(&self) -> bool {
        self.backends
            .iter()
            .any(|one| matches!(one.phase, Listing::Requested(_) | Listing::Running(..)))
    }

    /// Whether the last survey of it succeeded, and no other is called for.
    pub fn is_current(&self, backend: Backend) -> bool {
        matches!(self.backends[backend as usize].phase, Listing::Current)
    }

    /// Why the evidence is incomplete, if it is.
    pub fn fault(&self) -> Option<&Fault> {
        self.backends.iter().find_map(|one| one.failure.as_ref().map(|(fault, _)| fault))
    }

    /// After [`FirewallAction::Reset`].
    pub fn cancel(&mut self) {
        for surveying in &mut self.backends {
            (surveying.phase, surveying.failure, surveying.telling) =
                (Listing::Current, None, None);
        }
    }

    /// For a takeover: what a rival wrote while we stood by is no news.
    pub fn forget(&mut self) {
        self.backends = Default::default();
    }

    pub fn glanced(&mut self, idle: Backend, activity: Activity, now: Instant) {
        let surveying = &mut self.backends[idle as usize];
        if surveying.telling.is_none_or(|(seen, _)| seen != activity.telling) {
            surveying.telling = Some((activity.telling, now));
        }
        let may_wait = matches!(surveying.phase, Listing::Current | Listing::Due(_));
        if may_wait && surveying.failure.is_none() && surveying.activity != Some(activity) {
            let is_telling = surveying.activity.is_none_or(|seen| seen.telling != activity.telling);
            let pause =
                |took| if is_telling { took * 4 } else { timers::pause_after_listing(took) };
            surveying.phase =
                Listing::Due(surveying.last.map_or(now, |(end, took)| end + pause(took)));
        }
    }

    /// Since when nothing that kubelet does has happened in an idle backend, if that is known.
    pub fn steady_since(&self, idle: Backend) -> Option<Instant> {
        self.backends[idle as usize].telling.map(|(_, since)| since)
    }

    pub fn advance(&mut self, is_active: bool, step: &mut Step) {
        for (backend, surveying) in Backend::BOTH.into_iter().zip(&mut self.backends) {
            let scan_mode = match surveying.phase {
                Listing::Requested(scan_mode) => scan_mode,
                Listing::Due(at) if is_active && step.is_due(Timer::Scan, at) => self.scan_mode,
                _ => continue,
            };
            (surveying.phase, surveying.request) = (Listing::Running(step.now, scan_mode), None);
            step.act(FirewallAction::Scan(backend, scan_mode));
        }
    }

    /// True if kube-proxy's rules have appeared there since the last survey, or have changed.
    pub fn surveyed(
        &mut self,
        backend: Backend,
        outcome: Result<Scan, Fault>,
        step: &mut Step,
    ) -> bool {
        let (surveying, now) = (&mut self.backends[backend as usize], step.now);
        let Listing::Running(since, scan_mode) = surveying.phase else { return false };
        match outcome {
            Ok(scan) => {
                let is_comparable =
                    std::mem::replace(&mut surveying.last_means, scan_mode) == scan_mode;
                let is_written = scan.scan_result.iter().any(|(family, now)| {
                    let then = self.evidence.of(Tables { backend, family });
                    let has_changed =
                        is_comparable && then.kube_proxy_digest != now.kube_proxy_digest;
                    now.kube_proxy_rules && (!then.kube_proxy_rules || has_changed)
                });
                let was_known = surveying.activity.replace(scan.activity).is_some();
                surveying.phase = surveying.request.map_or(Listing::Current, Listing::Requested);
                surveying.failure = None;
                surveying.last = Some((now, now - since));
                let had_hint = self.evidence.has(backend, |scan_result| scan_result.kubelet);
                self.evidence.learn(backend, &scan);
                // A hint that comes to one backend has likely left the other.
                if was_known
                    && !had_hint
                    && self.evidence.has(backend, |scan_result| scan_result.kubelet)
                {
                    self.request(backend.other());
                }
                was_known && is_written
            }
            Err(fault) => {
                step.log(Level::Debug, format!("cannot list the {backend} backend: {fault}"));
                let mut patience =
                    surveying.failure.take().map_or(Patience::new(now), |(_, it)| it);
                surveying.phase = Listing::Due(patience.after_fault(since));
                surveying.failure = Some((fault, patience));
                false
            }
        }
    }
}
