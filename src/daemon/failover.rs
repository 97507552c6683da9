//! Carries out failover's actions. Probes and the sampling of flows have a thread of their own, because
//! a probe that is not closed within 200 ms would reach the application.

use std::cell::RefCell;
use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use control::{Event, FailoverAction};
use model::failover::{NextHop, Sighting};
use tokio::runtime::{Builder, Handle};
use tokio::sync::mpsc::{self, Sender};
use tokio::task::JoinHandle;

use super::Jobs;
use crate::host::addresses::Monitor;
use crate::host::flow_sampler::Sampler;
use crate::host::netlink::Netlink;
use crate::host::{cni_cache, endpoint_probe, routes};
use crate::threads::{self, Worker};

const RETRY: Duration = Duration::from_secs(3);
const CHANNEL_LENGTH: usize = 128;

pub struct Failover {
    runtime: Handle,
    sender: Sender<Event>,
    sampling: Option<JoinHandle<()>>,
    routes: Rc<RefCell<Option<Monitor>>>,
    last_descriptor: usize,
    /// The stamps of libcni's cache at the last two polls.
    stamps: [cni_cache::Stamp; 2],
}

/// For the events of the failover thread.
pub fn channel() -> (Sender<Event>, mpsc::Receiver<Event>) {
    mpsc::channel(CHANNEL_LENGTH)
}

impl Failover {
    pub fn start(sender: Sender<Event>, last_descriptor: usize) -> io::Result<Failover> {
        let own = Builder::new_current_thread().enable_all().build()?;
        let runtime = own.handle().clone();
        threads::spawn("failover", move || own.block_on(std::future::pending()))?;
        let (routes, stamps) = (Rc::new(Some(Monitor::open()?).into()), Default::default());
        Ok(Failover { runtime, sender, sampling: None, routes, last_descriptor, stamps })
    }

    /// `worker` takes what may block.
    pub fn perform(
        &mut self,
        action: FailoverAction,
        node_name: &str,
        worker: &Worker,
        jobs: &mut Jobs,
    ) {
        let (sender, last_descriptor) = (self.sender.clone(), self.last_descriptor);
        match action {
            FailoverAction::WatchFlows(is_wanted) => {
                self.sampling.take().iter().for_each(JoinHandle::abort);
                self.sampling = is_wanted.then(|| self.spawn(Box::pin(keep_sampling(sender))));
            }
            FailoverAction::Probe(round) => {
                // On old kernels this waits for a lock, which must not hold up the probes' thread.
                let hop =
                    Netlink::routing().and_then(|mut it| routes::next_hop(&mut it, round.to.ip()));
                self.spawn(Box::pin(async move {
                    let result =
                        async { endpoint_probe::run(round, hop?, last_descriptor).await }.await;
                    let failed =
                        |error: &io::Error| log::debug!("cannot probe {}: {error}", round.to);
                    let event = Event::EndpointProbed(round.to, result.inspect_err(failed).ok());
                    let _process_is_ending = sender.send(event).await;
                }));
            }
            FailoverAction::AwaitRouteChange => {
                let shared = self.routes.clone();
                jobs.add(async move {
                    let Some(mut monitor) = shared.take() else { return Event::Wake };
                    if monitor.change().await.is_err() {
                        tokio::time::sleep(RETRY).await;
                    }
                    shared.replace(Some(monitor));
                    Event::RoutesChanged
                });
            }
            FailoverAction::LookUpRoutes(ips) => {
                jobs.add_as(worker.run(move || look_up(&ips)), Event::RoutesFound);
            }
            FailoverAction::PollPods => {
                // A file may still be empty when its folder changes, so the next poll reads again.
                let (stamp, node_name) = (cni_cache::stamp(), node_name.to_owned());
                let stamps = [self.stamps[1], stamp];
                if std::mem::replace(&mut self.stamps, stamps) != [stamp; 2] {
                    jobs.add_as(worker.run(move || cni_cache::read(&node_name)), Event::PodsRead);
                }
            }
        }
    }

    fn spawn(&self, task: Pin<Box<dyn Future<Output = ()> + Send>>) -> JoinHandle<()> {
        self.runtime.spawn(task)
    }
}

fn look_up(ips: &[IpAddr]) -> Vec<(IpAddr, NextHop)> {
    let Ok(mut netlink) = Netlink::routing() else { return Vec::new() };
    ips.iter().filter_map(|ip| Some((*ip, routes::next_hop(&mut netlink, *ip).ok()?))).collect()
}

async fn keep_sampling(sender: Sender<Event>) {
    let report = |sightings: Vec<Sighting>| {
        // While control is busy, samples are dropped.
        if !sightings.is_empty() && sender.capacity() > CHANNEL_LENGTH / 2 {
            let _process_is_ending = sender.try_send(Event::FlowsSighted(sightings));
        }
    };
    let sample = async || -> io::Result<()> {
        let mut sampler = Sampler::open()?;
        loop {
            report(sampler.next().await?);
        }
    };
    let mut level = log::Level::Warn;
    while let Err(error) = sample().await {
        log::log!(
            level,
            "cannot follow conntrack's events, so dead endpoints go unnoticed: {error}; trying again"
        );
        level = log::Level::Debug;
        tokio::time::sleep(RETRY).await;
    }
}
