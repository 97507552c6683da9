//! Virtual time, and the timeline that explains a failure.

use std::cell::{Cell, RefCell};
use std::task::Poll;
use std::time::{Duration, Instant};

pub fn seconds(count: usize) -> Duration {
    Duration::from_secs(count as u64)
}

pub fn millis(count: usize) -> Duration {
    Duration::from_millis(count as u64)
}

pub struct Clock {
    start: Instant,
    now: Cell<Instant>,
    /// The earliest time that anything has asked for since the clock last moved.
    alarm: Cell<Option<Instant>>,
    /// `None` unless the run is being replayed.
    timeline: Option<RefCell<Vec<String>>>,
}

impl Clock {
    pub fn new(keeps_timeline: bool) -> Clock {
        let start = Instant::now();
        Clock {
            start,
            now: start.into(),
            alarm: None.into(),
            timeline: keeps_timeline.then(RefCell::default),
        }
    }

    pub fn now(&self) -> Instant {
        self.now.get()
    }

    pub fn elapsed(&self) -> Duration {
        self.now() - self.start
    }

    /// Whether `at` has come. If not, the clock will stop there.
    pub fn has_come(&self, at: Instant) -> bool {
        if at > self.now() {
            self.alarm.set(Some(self.alarm.get().map_or(at, |earlier| earlier.min(at))));
        }
        at <= self.now()
    }

    pub fn jump_to_next_alarm(&self) {
        self.now.set(self.alarm.take().expect("something is always awaited"));
    }

    pub async fn sleep(&self, time: Duration) {
        let until = self.now() + time;
        std::future::poll_fn(
            |_| if self.has_come(until) { Poll::Ready(()) } else { Poll::Pending },
        )
        .await;
    }

    pub fn tell(&self, who: &str, what: impl FnOnce() -> String) {
        if let Some(timeline) = &self.timeline {
            timeline.borrow_mut().push(format!(
                "{:>10.3}  {who:<6} {}",
                self.elapsed().as_secs_f64(),
                what()
            ));
        }
    }

    pub fn timeline(&self) -> Vec<String> {
        self.timeline.as_ref().map(RefCell::take).unwrap_or_default()
    }
}
