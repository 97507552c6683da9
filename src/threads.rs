//! Threads. Those that the proxy cannot do without are started with it and kept, since a node
//! that has run out of them later must still be served.

use std::io;
use std::sync::mpsc;

use tokio::sync::oneshot;

/// Rust's default stack of 2 MiB would count against a data limit.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let stack_bytes = if cfg!(debug_assertions) { 8 << 20 } else { 1 << 20 };
    std::thread::Builder::new().name(name.into()).stack_size(stack_bytes).spawn(work).map(drop)
}

/// A thread for work that blocks, which does one errand after another.
pub struct Worker(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Worker {
    pub fn start(name: &str) -> io::Result<Worker> {
        let (tasks, inbox) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        spawn(name, move || inbox.iter().for_each(|task| task())).map(|()| Worker(tasks))
    }

    /// The errand is queued at once, and done even if nobody waits for it.
    pub fn run<T: Send + 'static, E: FnOnce() -> T + Send + 'static>(
        &self,
        task: E,
    ) -> impl Future<Output = T> + use<T, E> {
        let (reply, result) = oneshot::channel();
        let _thread_outlives_us = self.0.send(Box::new(move || drop(reply.send(task()))));
        async move {
            match result.await {
                Ok(result) => result,
                // Only a panic ends the thread, and that ends the process.
                Err(_) => std::future::pending().await,
            }
        }
    }
}
