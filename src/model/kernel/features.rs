//! The kernel features that rules use, and the fallback for each.

use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoEnumIterator};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, EnumIter)]
pub enum Feature {
    NatTable,
    Dnat,
    Conntrack,
    FilterTable,
    Masquerade,
    RandomFully,
    Mark,
    Comment,
    AddrType,
    Statistic,
    Recent,
    Reject,
    Sctp,
    BridgeNetfilter,
    ConntrackNetlink,
    ConntrackEvents,
}

impl Feature {
    /// The feature's name, the fallback that replaces it, and what the fallback costs.
    fn description(self) -> [&'static str; 3] {
        match self {
            Feature::NatTable => ["nat table", "nothing", "no Service works"],
            Feature::Dnat => ["DNAT", "nothing", "no Service works"],
            Feature::Conntrack => ["conntrack", "nothing", "no Service works"],
            Feature::FilterTable => [
                "filter table",
                "nat rules alone",
                "refused clients time out, no localhost node ports",
            ],
            Feature::Masquerade => ["MASQUERADE", "SNAT to the node's address", "none"],
            Feature::RandomFully => {
                ["random-fully", "sequential SNAT ports", "SNAT ports clash, rarely"]
            }
            Feature::Mark => {
                ["mark", "conntrack matches", "more rules, no pod detection by interface"]
            }
            Feature::Comment => ["comment", "rules without comments", "none"],
            Feature::AddrType => ["addrtype", "a list of the node's addresses", "none"],
            Feature::Statistic => {
                ["statistic", "source-port ranges", "one client's connections spread unevenly"]
            }
            Feature::Recent => ["recent", "source-address buckets", "affinity has no timeout"],
            Feature::Reject => {
                ["REJECT", "DROP", "clients of a Service without endpoints time out"]
            }
            Feature::Sctp => ["sctp", "nothing", "SCTP ports are skipped"],
            Feature::BridgeNetfilter => [
                "br_netfilter",
                "masquerading on the bridge",
                "bridged pods lose the client's address",
            ],
            Feature::ConntrackNetlink => {
                ["conntrack netlink", "nothing", "stale UDP flows are not deleted"]
            }
            Feature::ConntrackEvents => [
                "conntrack events",
                "nothing",
                "failover does not notice an endpoint that goes silent",
            ],
        }
    }

    pub fn name(self) -> &'static str {
        self.description()[0]
    }

    pub fn instead(self) -> &'static str {
        self.description()[1]
    }

    pub fn cost(self) -> &'static str {
        self.description()[2]
    }

    /// The fallback and its cost, as one phrase.
    pub fn effect(self) -> String {
        match (self.instead(), self.cost()) {
            ("nothing", cost) => cost.into(),
            (instead, "none") => format!("using {instead} instead"),
            (instead, cost) => format!("using {instead} instead: {cost}"),
        }
    }

    pub fn is_essential(self) -> bool {
        matches!(self, Feature::NatTable | Feature::Dnat | Feature::Conntrack)
    }

    pub fn is_in_rules(self) -> bool {
        !matches!(
            self,
            Feature::BridgeNetfilter | Feature::ConntrackNetlink | Feature::ConntrackEvents
        )
    }

    /// Whether its absence makes a kernel "degraded". Few clusters use SCTP, and kube-proxy too
    /// does without `--random-fully` and conntrack events.
    pub fn is_expected(self) -> bool {
        !matches!(self, Feature::Sctp | Feature::RandomFully | Feature::ConntrackEvents)
    }
}

/// The features of one family. The default has them all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capabilities {
    missing: u16,
}

impl Capabilities {
    pub fn without(features: impl IntoIterator<Item = Feature>) -> Capabilities {
        Capabilities {
            missing: features.into_iter().fold(0, |bits, feature| bits | 1 << feature as u16),
        }
    }

    pub fn has(self, feature: Feature) -> bool {
        self.missing & 1 << feature as u16 == 0
    }

    pub fn missing(self) -> impl Iterator<Item = Feature> {
        Feature::iter().filter(move |feature| !self.has(*feature))
    }

    pub fn can_serve(self) -> bool {
        !self.missing().any(Feature::is_essential)
    }
}
