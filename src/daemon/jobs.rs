//! The actions that are running. Each ends with an event, or is cancelled by being dropped.

use std::pin::Pin;
use std::task::{Context, Poll};

use control::Event;

#[derive(Default)]
pub struct Jobs(Vec<Pin<Box<dyn Future<Output = Event>>>>);

impl Jobs {
    pub fn add(&mut self, job: impl Future<Output = Event> + 'static) {
        self.0.push(Box::pin(job));
    }

    /// Adds a job, and a function that turns its result into an event.
    pub fn add_as<T>(
        &mut self,
        job: impl Future<Output = T> + 'static,
        event: impl FnOnce(T) -> Event + 'static,
    ) {
        self.add(async move { event(job.await) });
    }

    /// Polls all jobs in the order in which they began. There are never more than a handful.
    pub fn poll(&mut self, context: &mut Context) -> Poll<Event> {
        for index in 0..self.0.len() {
            if let Poll::Ready(event) = self.0[index].as_mut().poll(context) {
                drop(self.0.remove(index));
                return Poll::Ready(event);
            }
        }
        Poll::Pending
    }
}
