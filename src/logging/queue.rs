//! Writes the log from a thread of its own, so that the proxy never blocks on a reader that has
//! stopped reading.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// While the queue holds this much, further lines are dropped and counted.
const MAX_QUEUED_BYTES: usize = 64 * 1024;
/// The caller waits up to this long for its line to be written, so a line normally appears before
/// the action that it announces.
const BRIEF_WAIT: Duration = Duration::from_millis(20);
const EXIT_WAIT: Duration = Duration::from_secs(1);

struct State {
    queued: Vec<u8>,
    dropped_lines: u64,
    is_writing: bool,
    /// Set when a wait has timed out. Callers then do not wait until the queue has drained.
    is_stalled: bool,
}

static STATE: Mutex<State> = Mutex::new(State {
    queued: Vec::new(),
    dropped_lines: 0,
    is_writing: false,
    is_stalled: false,
});
static CHANGED: Condvar = Condvar::new();

fn lock() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The queue's writing end. Each call of `write` must pass one whole line.
pub(super) struct Queue;

impl Queue {
    /// Starts the thread. `describe_loss` formats the line that says how many lines were dropped.
    pub fn start(describe_loss: impl Fn(u64) -> String + Send + 'static) -> io::Result<Queue> {
        let write_for_ever = move || {
            let mut state = lock();
            loop {
                let waited = CHANGED.wait_while(state, |state| state.queued.is_empty());
                state = waited.unwrap_or_else(PoisonError::into_inner);
                let mut bytes = std::mem::take(&mut state.queued);
                if state.dropped_lines > 0 {
                    bytes.extend(describe_loss(std::mem::take(&mut state.dropped_lines)).bytes());
                }
                state.is_writing = true;
                drop(state);
                let _nobody_to_tell = io::stderr().write_all(&bytes);
                state = lock();
                (state.is_writing, state.is_stalled) = (false, !state.queued.is_empty());
                CHANGED.notify_all();
            }
        };
        crate::threads::spawn("log", write_for_ever).map(|()| Queue)
    }
}

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = lock();
        match state.queued.len() < MAX_QUEUED_BYTES {
            true => state.queued.extend(line),
            false => state.dropped_lines += 1,
        }
        CHANGED.notify_all();
        if !state.is_stalled {
            wait_until_written(state, BRIEF_WAIT);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits briefly for the queued lines to be written. Call it before the process exits.
pub fn finish() {
    wait_until_written(lock(), EXIT_WAIT);
}

fn wait_until_written(state: MutexGuard<State>, limit: Duration) {
    let is_busy = |state: &mut State| state.is_writing || !state.queued.is_empty();
    let waited = CHANGED.wait_timeout_while(state, limit, is_busy);
    let (mut state, wait) = waited.unwrap_or_else(PoisonError::into_inner);
    state.is_stalled = wait.timed_out();
}
