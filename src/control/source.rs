//! Where the objects come from, how fresh they are, and when the snapshot is read.

use std::time::{Duration, Instant};

use log::Level;
use model::objects::{Kind, Object};
use model::settings::Settings;
use model::source::Update;
use model::{Cluster, ListBuffer, NODE_NAME_FIX, roughly};
use serde::{Deserialize, Serialize};

use crate::failover::Contact;
use crate::freshness::Freshness;
use crate::saving::{Saving, Unsaved};
use crate::step::Step;
use crate::{Action, Fatal, HostAction, LoadedSnapshot, Problem, Reason, timers};

/// Where the current objects came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    #[default]
    Nowhere,
    Snapshot {
        /// Whether the installed rules were written in this boot, and so may be newer than the snapshot.
        trusts_rules: bool,
    },
    Live,
}

pub(crate) struct Source {
    pub cluster: Cluster,
    pub origin: Origin,
    list_buffer: ListBuffer,
    is_file: bool,
    pub has_snapshots: bool,
    pub started: Instant,
    /// When to stop waiting for the first lists and read the snapshot. It is `None` afterwards.
    give_up_at: Option<Instant>,
    /// When the first Services stop waiting for the Node.
    node_due: Option<Instant>,
    /// While the snapshot is being read, when the first Services stop waiting for it.
    snapshot_due: Option<Instant>,
    /// Indexed by `Kind`.
    freshness: [Freshness; 3],
    pub credential_expiry: Option<f64>,
    pub failures: u64,
    /// How many of the failures belong to the present outage.
    attempts: u32,
    node_lists: u32,
    pub saving: Saving,
    /// Whether the snapshot in use is known to have something that the rules have withdrawn.
    pub is_behind_rules: bool,
}

impl Source {
    pub fn new(settings: &Settings, now: Instant) -> Source {
        let (cluster, list_buffer) = Default::default();
        let is_file = settings.from_file.is_some();
        Source {
            cluster,
            origin: Origin::Nowhere,
            list_buffer,
            is_file,
            // A `--from-file` input is on disk already, so it needs no snapshot.
            has_snapshots: !is_file && settings.state_dir.is_some(),
            started: now,
            give_up_at: Some(now + timers::FIRST_ANSWER),
            node_due: None,
            snapshot_due: None,
            freshness: Kind::WATCHED.map(|_| Freshness::new(now)),
            credential_expiry: None,
            failures: 0,
            attempts: 0,
            node_lists: 0,
            saving: Saving::default(),
            is_behind_rules: false,
        }
    }

    /// Whether the `--from-file` input is still unread. If it is bad we exit, so we touch nothing yet.
    pub fn is_being_checked(&self) -> bool {
        self.is_file && self.origin == Origin::Nowhere
    }

    /// How long the objects may have been out of date. It is 0 while all watches are open.
    pub fn age(&self, now: Instant) -> Duration {
        self.age_of_services(now).max(self.freshness[Kind::Node as usize].age(now))
    }

    /// The same without the Node, which may fail on its own for good.
    pub fn age_of_services(&self, now: Instant) -> Duration {
        let [services, slices, _] = &self.freshness;
        services.age(now).max(slices.age(now))
    }

    /// A watch that is only closed and reopened is no outage, and neither is a bad `--from-file` input.
    pub fn contact(&self, now: Instant) -> Contact {
        let ([services, slices, node], age) = (&self.freshness, self.age_of_services(now));
        let is_lost =
            services.is_failing() || slices.is_failing() || age >= timers::SERVER_LOST_AFTER;
        Contact {
            lost_for: (is_lost && !self.is_file).then_some(age),
            is_node_watched: node.is_watched(),
            is_node_denied: node.is_denied(),
            node_lists: self.node_lists,
        }
    }

    /// Whether the server has long refused us the Services or their slices.
    pub fn is_locked_out(&self, now: Instant) -> bool {
        let [services, slices, _] = &self.freshness;
        [services, slices].iter().any(|it| it.is_refused_for(timers::CREDENTIAL_GRACE, now))
    }

    pub fn accept(&mut self, update: Update, step: &mut Step) {
        match &update {
            Update::ListBegins(Kind::ServiceCidr) | Update::ListEnds(Kind::ServiceCidr) => {}
            Update::ListBegins(_) => {
                self.give_up_at.iter_mut().for_each(|at| *at = self.started + timers::FIRST_LIST);
            }
            Update::Failed(_, failure) if self.is_file && self.origin == Origin::Nowhere => {
                return step.act(Action::Quit(Fatal::BadSource(failure.clone())));
            }
            Update::Failed(kind, failure) => {
                if *kind != Kind::Node {
                    self.give_up_at.iter_mut().for_each(|at| *at = self.started);
                }
                let is_new = !self.freshness.iter().any(Freshness::is_failing);
                self.attempts = if is_new { 1 } else { self.attempts.saturating_add(1) };
                self.failures += 1;
                self.freshness[*kind as usize].failed(failure, step.now);
            }
            Update::Stale(kind, age) => self.freshness[*kind as usize].watch_lost(*age, step.now),
            Update::ListEnds(kind) => {
                self.node_lists = self.node_lists.wrapping_add((*kind == Kind::Node).into());
                self.freshness[*kind as usize].replaced(Duration::ZERO, step.now)
            }
            Update::Watching(kind) => self.freshness[*kind as usize].watching(),
            Update::CredentialExpiry(expiry) => self.credential_expiry = *expiry,
            _ => {}
        }
        self.list_buffer.accept(update, &mut self.cluster);
        self.go_live_if_complete();
    }

    fn go_live_if_complete(&mut self) {
        if !self.list_buffer.is_complete() {
            return;
        }
        let is_unread = self.give_up_at.is_some() || self.snapshot_due.is_some();
        if self.cluster.node().is_none() && self.has_snapshots && is_unread {
            // If the Node has been deleted, only the snapshot knows what it was.
            self.give_up_at.iter_mut().for_each(|at| *at = self.started);
        } else {
            (self.origin, self.give_up_at) = (Origin::Live, None);
        }
    }

    /// Takes the Node from a snapshot that has been read, if the server says that there is none.
    pub fn recall_deleted_node(&mut self, loaded: Option<&LoadedSnapshot>) {
        let is_deleted = self.list_buffer.has_listed(Kind::Node) && self.cluster.node().is_none();
        for object in loaded.filter(|_| is_deleted).into_iter().flat_map(|it| &it.objects) {
            if let Object::Node(node) = object {
                self.cluster.put(Object::Node(node.followed_by(None).into()).into_item());
            }
        }
        self.snapshot_due = None;
        self.go_live_if_complete();
    }

    /// Rules that are made without the Node may close its node ports, so it is worth a short wait.
    fn wait_for_node(&mut self, step: &mut Step) {
        let due = *self.node_due.get_or_insert(step.now + timers::LATE_NODE);
        self.give_up_at.iter_mut().for_each(|at| *at = due - timers::LATE_NODE / 2);
        if step.is_due(due) {
            self.list_buffer.go_on_without_node(&mut self.cluster);
            self.go_live_if_complete();
        }
    }

    pub fn advance(&mut self, step: &mut Step) {
        if self.snapshot_due.take_if(|at| step.is_due(*at)).is_some() {
            self.go_live_if_complete();
        }
        if self.list_buffer.awaits_node() && !self.is_file {
            self.wait_for_node(step);
        }
        if self.give_up_at.take_if(|at| step.is_due(*at)).is_some() && self.has_snapshots {
            self.snapshot_due = Some(step.now + timers::LATE_NODE);
            step.act(HostAction::ReadSnapshot);
        }
    }

    /// Only objects that came from the API server are saved.
    pub fn is_to_be_saved(&self) -> bool {
        self.has_snapshots && self.origin == Origin::Live
    }

    pub fn snapshot_read(
        &mut self,
        outcome: Result<Option<LoadedSnapshot>, String>,
        step: &mut Step,
    ) {
        let LoadedSnapshot { objects, age, is_from_this_boot, unsaved } = match outcome {
            // The server has answered while the disk was being read.
            _ if self.origin == Origin::Live && self.list_buffer.has_listed(Kind::Node) => return,
            Ok(Some(loaded)) => loaded,
            Ok(None) => return,
            Err(cause) => return self.saving.read_failed(&cause, step.now),
        };
        let needs_services = self.origin != Origin::Live && !self.list_buffer.awaits_node();
        let is_needed = |kind| match kind {
            Kind::Service | Kind::Slice => needs_services,
            Kind::Node | Kind::ServiceCidr => !self.list_buffer.has_listed(kind),
        };
        let items = objects.into_iter().map(Object::into_item);
        items.filter(|item| is_needed(item.kind)).for_each(|item| self.cluster.put(item));
        for kind in Kind::WATCHED.into_iter().filter(|kind| is_needed(*kind)) {
            self.freshness[kind as usize].replaced(age, step.now);
        }
        if !needs_services {
            return;
        }
        let caveat = match (is_from_this_boot, age > timers::POD_ADDRESSES_LAST) {
            (true, false) => "",
            (false, false) => {
                ", without this node's pods, whose addresses have changed with the reboot"
            }
            (true, true) => {
                ", without other nodes' pods, since other pods may have their addresses"
            }
            (false, true) => ", without any pods, since other pods may have their addresses",
        };
        let trusts_rules = unsaved.is_some_and(|it| it != Unsaved::LeftOutEndpoints);
        self.is_behind_rules = unsaved == Some(Unsaved::Withdrawals);
        let old = roughly(age.as_secs_f64());
        let message =
            format!("the API server does not answer; serving from a snapshot {old} old{caveat}");
        step.log(Level::Warn, message);
        self.origin = Origin::Snapshot { trusts_rules };
    }

    pub fn problems(&self, settings: &Settings, now: Instant, problems: &mut Vec<Problem>) {
        if let Some(failure) = self.freshness.iter().find_map(|it| it.describe_failure(now)) {
            let subject = if self.is_file { "reading the file" } else { "the API server" };
            let message = format!("{failure}; any rules in place stay");
            let problem = Problem::new(Reason::SourceFailing, subject, message);
            problems.push(Problem { attempts: self.attempts, ..problem });
        }
        problems.extend(self.saving.problem());
        problems.extend(self.cluster.warnings().map(|(object, text)| {
            Problem::new(Reason::InvalidObject, object.clone(), format!("{object}: {text}"))
        }));
        let lacks_node = self.list_buffer.has_listed(Kind::Node) && self.cluster.node().is_none();
        if self.origin != Origin::Nowhere && lacks_node && !self.is_file {
            let name = &settings.node_name;
            let message = format!(
                "there is no Node named {name:?}. Services are served, but those with a Local traffic \
                 policy may fail. Fix: {NODE_NAME_FIX}"
            );
            problems.push(Problem::new(Reason::NodeMissing, format!("Node {name}"), message));
        }
    }
}
