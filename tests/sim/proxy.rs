//! The real control code and data plane, with a fake in the place of the daemon's host.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use control::*;
use edge_kube_proxy::daemon::{Jobs, Planes};
use edge_kube_proxy::dataplane::Netfilter;
use edge_kube_proxy::dataplane::iptables::Iptables;
use model::Host;
use model::objects::Kind;
use model::source::Restarts;

use crate::World;
use crate::faults::Trouble;
use crate::kernel::FakeKernel;
use crate::kube_proxy::{HEALTH_PORT, METRICS_PORT};
use crate::native::FakeNative;
use crate::time::millis;
use crate::watcher::FakeWatcher;

/// More steps than this at one instant mean that control is going round in circles.
const MAX_STEPS: usize = 1000;

pub struct Proxy {
    world: Rc<World>,
    pub control: Control,
    planes: Planes<Netfilter<FakeKernel, FakeNative>>,
    jobs: Jobs,
    watchers: [FakeWatcher; 3],
    last_read: Option<(bool, usize)>,
}

impl Proxy {
    pub fn start(world: &Rc<World>) -> Proxy {
        let (now, restarts) = (world.clock.now(), Restarts::default());
        world.our_ports.take();
        world.site.borrow_mut().iter_mut().for_each(|site| site.proxy_started(now));
        world.checker.borrow_mut().started();
        Proxy {
            world: world.clone(),
            control: Control::new(world.settings.clone(), now),
            planes: Planes::new(Netfilter {
                iptables: Iptables(FakeKernel(world.clone()).into()),
                native: FakeNative(world.clone()).into(),
            }),
            jobs: Jobs::default(),
            watchers: Kind::WATCHED.map(|kind| FakeWatcher::new(kind, &restarts, now)),
            last_read: None,
        }
    }

    /// Does all that is due at this instant.
    pub fn go_on(&mut self) {
        let (world, mut updates) = (self.world.clone(), Vec::new());
        self.watchers.iter_mut().for_each(|watcher| watcher.advance(&world, &mut updates));
        let mut events =
            VecDeque::from_iter((!updates.is_empty()).then_some(Event::Source(updates)));
        let mut context = Context::from_waker(Waker::noop());
        for _ in 0..MAX_STEPS {
            let mut finished = |jobs: &mut Jobs| match jobs.poll(&mut context) {
                Poll::Ready(event) => Some(event),
                Poll::Pending => None,
            };
            let next = (events.pop_front())
                .or_else(|| finished(&mut self.planes.jobs))
                .or_else(|| finished(&mut self.jobs))
                .or_else(|| world.site.borrow_mut().as_mut()?.next_event(&world))
                .or_else(|| world.clock.has_come(self.control.deadline()).then_some(Event::Wake));
            let Some(event) = next else { return };
            let is_idle_poll = matches!(
                event,
                Event::Polled(..) | Event::HostRead(Ok(None)) | Event::FlowsSighted(_)
            );
            let may_change_problems = matches!(event, Event::Committed(..) | Event::Source(_));
            if let (Event::Committed(..), Some(engine)) = (&event, self.control.engine()) {
                world.site.borrow_mut().iter_mut().for_each(|site| site.read_rules(engine, &world));
            }
            tell_event(&world, &event);
            world.check_withdrawals(&event, &self.control);
            world.checker.borrow_mut().saw_event(&event, world.clock.now());
            for action in self.control.step(world.clock.now(), event) {
                tell_action(&world, &action);
                world.check_action(&action, &self.control);
                match action {
                    Action::Firewall(action) => {
                        events.extend(self.planes.perform(action, self.control.cluster()))
                    }
                    Action::Host(action) => events.extend(self.perform(action)),
                    Action::Failover(action) => {
                        if let Some(site) = world.site.borrow_mut().as_mut() {
                            site.perform(action, &world);
                        }
                    }
                    Action::Note(_) => {}
                    Action::Quit(why) => world.violate(format!("it quit: {why}")),
                }
            }
            // The step that asked for the poll, at this same instant, was checked.
            if !is_idle_poll {
                world.check_step(&self.control);
            }
            if may_change_problems {
                world.check_problems(&self.control);
            }
        }
        world.violate("6: control keeps asking to be woken at the same instant");
    }

    fn perform(&mut self, action: HostAction) -> Option<Event> {
        let world = self.world.clone();
        let descriptor = || match world.has(Trouble::OutOfDescriptors) {
            true => Err(io::Error::other("too many open files")),
            false => Ok(()),
        };
        let later = |event: Event| {
            let world = world.clone();
            async move {
                world.clock.sleep(millis(1 + world.below(20))).await;
                event
            }
        };
        match action {
            HostAction::Read => {
                return Some(Event::HostRead(descriptor().map(|()| self.read_host())));
            }
            HostAction::Tune => return Some(Event::Tuned(Vec::new())),
            HostAction::OpenLocalhost => return Some(Event::LocalhostOpened(Ok(()))),
            HostAction::Route(family, _) => {
                return Some(Event::Routed(family, descriptor().map(|()| (0, 0))));
            }
            HostAction::Listen(wanted) => return Some(Event::Listening(self.listen(wanted))),
            HostAction::Sweep(family, sweep) => {
                world.site.borrow_mut().iter_mut().for_each(|site| site.sweep(&sweep));
                self.jobs.add(later(Event::Swept(family, descriptor().map(|()| 0))))
            }
            HostAction::PruneIpvs(family, _) => {
                let pruned = descriptor().map(|()| world.has_stale_ipvs[family].set(false));
                self.jobs.add(later(Event::IpvsPruned(family, pruned.map(|()| None))))
            }
            HostAction::FindOtherProxy(search) => self.jobs.add(later(Event::OtherProxySearched(
                descriptor().map(|()| self.find_other_proxy(search)),
            ))),
            HostAction::ReadSnapshot => {
                let recall = |(objects, _)| LoadedSnapshot {
                    objects,
                    age: Duration::ZERO,
                    is_from_this_boot: true,
                    unsaved: Some(world.unsaved.get()),
                };
                let loaded = world.snapshot.borrow().clone().map(recall);
                self.jobs.add(later(Event::SnapshotRead(Ok(loaded))));
            }
            HostAction::ReadMemos => {
                let memos = world.snapshot.borrow().as_ref().map(|(_, memos)| memos.clone());
                self.jobs.add(later(Event::MemosRead(memos.unwrap_or_default())));
            }
            HostAction::MarkUnsaved(unsaved) => world.unsaved.set(unsaved),
            HostAction::SaveSnapshot(Saved { objects, memos, .. }, _) => {
                let new = Some((objects, memos));
                let has_changed = world.snapshot.replace(new.clone()) != new;
                world.checker.borrow_mut().snapshot_writes += usize::from(has_changed);
                self.jobs.add(later(Event::SnapshotSaved(Ok(has_changed.into()))));
            }
        }
        None
    }

    fn read_host(&mut self) -> Option<Host> {
        let state = Some((self.world.extra_address.get(), self.world.ipvs_footprint.get()));
        (std::mem::replace(&mut self.last_read, state) != state).then(|| self.world.host())
    }

    fn listen(&self, wanted: Listeners) -> Listening {
        let kube_proxy = self.world.kube_proxy.borrow();
        let is_free = |port: u16| {
            kube_proxy.as_ref().is_none_or(|kube_proxy| !kube_proxy.ports.contains(&port))
        };
        let addresses = wanted
            .health
            .into_iter()
            .chain(wanted.metrics)
            .chain(wanted.checks.iter().map(|it| it.address));
        let (held, taken): (Vec<_>, Vec<_>) =
            addresses.partition(|address| is_free(address.port()));
        self.world.our_ports.replace(held);
        Listening {
            failed: taken
                .into_iter()
                .map(|at| (at, io::Error::from(io::ErrorKind::AddrInUse).into()))
                .collect(),
            vacant: wanted.watched.into_iter().filter(|address| is_free(address.port())).collect(),
        }
    }

    fn find_other_proxy(&self, search: Search) -> Option<OtherProxy> {
        let kube_proxy = self.world.kube_proxy.borrow();
        let kube_proxy = kube_proxy.as_ref()?;
        let port =
            [HEALTH_PORT, METRICS_PORT].into_iter().find(|port| kube_proxy.ports.contains(port));
        let sees_process = kube_proxy.setup.is_visible
            && (search.by_process || search.known == Some(OtherProxy::Process(1)));
        port.map(|port| OtherProxy::Port(([127, 0, 0, 1], port).into()))
            .or(sees_process.then_some(OtherProxy::Process(1)))
    }
}

fn tell_event(world: &World, event: &Event) {
    let tell = |what: &dyn Fn() -> String| world.clock.tell("", what);
    match event {
        Event::Source(updates) => tell(&|| format!("{} updates from the server", updates.len())),
        Event::Committed(family, Ok(commit)) => tell(&|| {
            format!(
                "{family} committed {:?} rules; damage {:?}",
                commit.rules_written,
                commit.audit.map(|it| it.damage)
            )
        }),
        Event::Committed(family, Err(sync_error)) => {
            tell(&|| format!("{family} commit failed: {}", sync_error.fault))
        }
        Event::Audited(family, audit) => {
            tell(&|| format!("{family} audited: {:?}", audit.clone().map(|it| it.damage)))
        }
        Event::Probed(tables, Ok(probe)) => tell(&|| {
            format!("{tables} lacks {:?}", Vec::from_iter(probe.reportable().map(|it| it.0)))
        }),
        Event::Probed(tables, Err(fault)) => tell(&|| format!("{tables} probe failed: {fault}")),
        Event::Removed(store, outcome) => tell(&|| format!("{store} removed: {outcome:?}")),
        Event::Scanned(engine, Err(fault)) => tell(&|| format!("{engine} scan failed: {fault}")),
        _ => {}
    }
}

fn tell_action(world: &World, action: &Action) {
    let tell = |what: &dyn Fn() -> String| world.clock.tell("proxy", what);
    match action {
        Action::Firewall(FirewallAction::Commit(request, names)) => {
            tell(&|| {
                format!(
                    "commits {} {} Services (repair: {}, bisect: {})",
                    names.len(),
                    request.context.node_config.family,
                    request.repair,
                    request.bisect
                )
            });
        }
        Action::Firewall(FirewallAction::Scan(backend, _)) => tell(&|| format!("scans {backend}")),
        Action::Note(Note::Chosen(engine, reason)) => {
            tell(&|| format!("uses {engine}, because {reason}"))
        }
        Action::Note(Note::Changed(_, text)) => tell(&|| format!("logs: {text}")),
        Action::Note(Note::Log(level, text)) if *level <= log::Level::Info => {
            tell(&|| format!("logs: {text}"))
        }
        _ => {}
    }
}
