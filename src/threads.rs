//! Starts threads. The proxy starts all that it needs at once and keeps them, so that it still
//! works if the node later runs out of threads.

use std::io;
use std::sync::mpsc;

use tokio::sync::oneshot;

/// Starts a thread with a small stack, since Rust's default of 2 MiB counts against a data limit.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let stack_bytes = if cfg!(debug_assertions) { 8 << 20 } else { 1 << 20 };
    std::thread::Builder::new().name(name.into()).stack_size(stack_bytes).spawn(work).map(drop)
}

/// Does `work` for all items at the same time. An item that gets no thread is done on this one.
pub fn each_at_once<'a, T: Sync, R: Send>(
    items: &'a [T],
    work: impl Fn(&'a T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let work = &work;
        let start = |item| std::thread::Builder::new().spawn_scoped(scope, move || work(item)).ok();
        let threads = Vec::from_iter(items.iter().map(start));
        let results = threads.into_iter().map(|thread| thread?.join().ok());
        results.zip(items).map(|(result, item)| result.unwrap_or_else(|| work(item))).collect()
    })
}

/// A thread that runs blocking tasks, one after another.
#[derive(Clone)]
pub struct Worker(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Worker {
    pub fn start(name: &str) -> io::Result<Worker> {
        let (tasks, inbox) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        spawn(name, move || inbox.iter().for_each(|task| task())).map(|()| Worker(tasks))
    }

    /// The task is queued at once, and runs even if nobody awaits its result.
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
