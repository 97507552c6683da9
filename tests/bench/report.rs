//! Collects samples, and writes them as the tables of `docs/performance.md`.

use std::path::Path;

use crate::contender::Contender;
use crate::{HEADLINE, chart};

pub const MEMORY: &str = "peak resident memory, MiB";
pub const START: &str = "start to all Services answering, ms";
pub const UPDATE: &str = "API write to first packet, ms";
pub const UPDATE_CPU: &str = "CPU per update with children, ms";
pub const OWN_CPU: &str = "CPU per update, own, ms";
pub const FIRST_PACKET: &str = "first packet above no rules, µs";
pub const RULES: &str = "rules";
pub const CHILD_MEMORY: &str = "peak memory of a child, MiB";
pub const START_BYTES: &str = "on the wire for a start, KiB";
pub const FLOOR: &str = "bare restore of one update, ms";
pub const WATCH_FLOOR: &str = "API write to a bare watch's event, ms";
pub const CHURN_LAG: &str = "lag at 100 changes a second, ms";
pub const CHURN_CPU: &str = "CPU at 100 changes a second, % of a core";
pub const LIMITED_START: &str = "start under a 64 MiB data limit, ms";
pub const IDLE_CPU: &str = "idle CPU with children, % of a core";
pub const IDLE_FORKS: &str = "children in an idle minute";
pub const IDLE_WRITES: &str = "files written in an idle minute";
pub const IDLE_BYTES: &str = "idle for ten minutes, KiB an hour";
pub const LONG_IDLE_BYTES: &str = "idle for half an hour, KiB an hour";
pub const FIRST_REFUSED_BYTES: &str = "a start with refused credentials, KiB in the first minute";
pub const REFUSED_BYTES: &str = "credentials refused, KiB a minute";
pub const OUTAGE_BYTES: &str = "the link is down for 25 s, KiB";
pub const OUTAGE_DELAY: &str = "a change from meanwhile arrives after, ms";
pub const SILENCE_BYTES: &str = "the link is silent for 25 s, KiB";
pub const SILENCE_DELAY: &str = "a change from that silence arrives after, ms";

pub const METERED: &str = "A metered link, at 500 Services";
pub const WIDE: &str = "One Service of 5,000 endpoints";
pub const AT_DEFAULTS: &str = "1,000 Services, default settings";

/// The scenario, the measure, and ours over kube-proxy's at most, on legacy.
const THRIFT_TARGETS: [(&str, &str, f64); 6] = [
    (METERED, IDLE_BYTES, 3.0),
    (METERED, LONG_IDLE_BYTES, 3.0),
    (METERED, REFUSED_BYTES, 1.0),
    (METERED, OUTAGE_BYTES, 0.25),
    (AT_DEFAULTS, CHURN_CPU, 1.0),
    (AT_DEFAULTS, CHURN_LAG, 0.3),
];

/// Ours over kube-proxy's, at most, on legacy, on nft and native. 0 stands for no target.
pub const TARGETS: [(&str, [f64; 3]); 6] = [
    (MEMORY, [0.10, 0.10, 0.08]),
    (START, [0.4, 0.25, 0.15]),
    (UPDATE, [0.4, 0.4, 0.03]),
    (UPDATE_CPU, [0.33, 0.33, 0.03]),
    (FIRST_PACKET, [0.0, 0.0, 1.0]),
    (RULES, [0.45, 0.45, 0.0]),
];

const BEGIN: &str = "<!-- Written by make bench -->\n";
const END: &str = "<!-- End of what make bench writes -->\n";

/// One contender's samples in one scenario. `None` stands for a step that did not finish.
#[derive(Default)]
pub struct Samples(Vec<(&'static str, Option<f64>)>);

impl Samples {
    pub fn add(&mut self, measure: &'static str, value: Option<f64>) -> Option<()> {
        self.0.push((measure, value));
        value.map(drop)
    }

    pub fn append(&mut self, others: Samples) {
        self.0.extend(others.0);
    }

    fn sorted(&self, measure: &str) -> Option<Vec<f64>> {
        let values = self.0.iter().filter(|(name, _)| *name == measure).map(|(_, value)| *value);
        let mut values: Vec<f64> = values.collect::<Option<_>>()?;
        values.sort_by(f64::total_cmp);
        Some(values)
    }

    /// Memory is a peak, so its largest sample counts; for the rest, the median.
    pub fn median(&self, measure: &str) -> Option<f64> {
        let values = self.sorted(measure)?;
        if measure == MEMORY { values.last() } else { values.get(values.len() / 2) }.copied()
    }

    fn cell(&self, measure: &str) -> String {
        match (self.sorted(measure).as_deref(), self.median(measure)) {
            (None, _) => "did not finish".into(),
            (Some([least, .., most]), Some(median)) if number(*least) != number(*most) => {
                format!("{} ({}–{})", number(median), number(*least), number(*most))
            }
            (_, median) => median.map(number).unwrap_or_default(),
        }
    }
}

#[derive(Default)]
pub struct Results(Vec<(String, Contender, Samples)>);

impl Results {
    pub fn scenario(&mut self, title: &str, contender: Contender) -> &mut Samples {
        if let Some((_, _, last)) = self.0.last() {
            measures([last])
                .into_iter()
                .for_each(|measure| eprintln!("    {measure}: {}", last.cell(measure)));
        }
        eprintln!("{title}: {}", contender.name);
        &mut self.0.push_mut((title.into(), contender, Samples::default())).2
    }

    /// The headline scenario's value for the contender at this place in [`Contender::ALL`].
    pub fn headline(&self, contender: usize, measure: &str) -> Option<f64> {
        self.value(&services(HEADLINE), contender, measure)
    }

    fn value(&self, title: &str, contender: usize, measure: &str) -> Option<f64> {
        let is_it = |entry: &&(String, Contender, Samples)| {
            entry.0 == title && entry.1.name == Contender::ALL[contender].name
        };
        self.0.iter().find(is_it)?.2.median(measure)
    }

    /// Ours over kube-proxy's, on legacy (0), on nft (1) or native (2).
    fn ratio(&self, title: &str, backend: usize, measure: &str, target: f64) -> String {
        let [ours, theirs] = [0, 1].map(|whose| self.value(title, 2 * backend + whose, measure));
        judge(ours.zip(theirs).map(|(ours, theirs)| ours / theirs), target)
    }

    /// What a user gets: each of ours, with kube-proxy's on the same backend in brackets.
    fn summary(&self) -> String {
        let title = services(HEADLINE);
        let mut out = format!(
            "\n| At {title}, with kube-proxy in brackets | legacy | nft | native |\n|---|---|---|---|\n"
        );
        for (measure, _) in TARGETS.into_iter().filter(|(measure, _)| *measure != RULES) {
            let cell = |backend: usize| {
                let [ours, theirs] = [0, 1].map(|whose| {
                    self.headline(2 * backend + whose, measure).map_or("none".into(), number)
                });
                format!("**{ours}** ({theirs})")
            };
            out += &format!("| {measure} | {} |\n", [0, 1, 2].map(cell).join(" | "));
        }
        out
    }

    fn targets(&self) -> String {
        let (title, name) = (services(HEADLINE), |measure: &'static str| {
            measure.rsplit_once(", ").map_or(measure, |(name, _unit)| name)
        });
        let mut out = format!(
            "\n## Targets\n\nEach ratio is followed by the most that it is meant to be.\n\n\
             | Ours over kube-proxy's, at {title} | legacy | nft | native |\n|---|---|---|---|\n"
        );
        for (measure, targets) in TARGETS {
            let cells =
                [0, 1, 2].map(|backend| self.ratio(&title, backend, measure, targets[backend]));
            out += &format!("| {} | {} |\n", name(measure), cells.join(" | "));
        }
        let wide = [(0, 0.0), (1, 0.0), (2, 1.0)]
            .map(|(backend, target)| self.ratio(WIDE, backend, FIRST_PACKET, target));
        out += &format!(
            "| the same first packet, to one Service of 5,000 endpoints | {} |\n",
            wide.join(" | ")
        );
        out += "\n| Ours at 10,000 Services | legacy | nft | native |\n|---|---|---|---|\n";
        for (measure, size, targets) in
            [(UPDATE, 100, [0.0, 0.0, 1.5]), (START, HEADLINE, [10.0; 3])]
        {
            let growth = |backend: usize| {
                let [large, small] =
                    [10_000, size].map(|size| self.value(&services(size), 2 * backend, measure));
                judge(large.zip(small).map(|(large, small)| large / small), targets[backend])
            };
            out += &format!(
                "| {}, over that at {} | {} |\n",
                name(measure),
                number(size as f64),
                [0, 1, 2].map(growth).join(" | ")
            );
        }
        out += "\n| Ours over kube-proxy's, on the link and at default settings | legacy |\n|---|---|\n";
        for (title, measure, target) in THRIFT_TARGETS {
            out += &format!("| {} | {} |\n", name(measure), self.ratio(title, 0, measure, target));
        }
        out
    }

    fn tables(&self) -> String {
        let head = format!("{}\nMeasured on {}.\n{}", self.summary(), hardware(), self.targets());
        head + &self.scenarios()
    }

    fn scenarios(&self) -> String {
        let mut out = String::new();
        let mut groups: Vec<_> = self.0.chunk_by(|a, b| a.0 == b.0).collect();
        // The sizes come first, in the order in which they were measured.
        groups.sort_by_key(|group| {
            group[0].0.strip_suffix(" Services").is_none_or(|it| it.contains(' '))
        });
        for group in groups {
            let row = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
            out += &format!(
                "\n## {}\n\n| {}",
                group[0].0,
                row(group.iter().map(|entry| entry.1.name.into()).collect())
            );
            out += &format!("|{}\n", "---|".repeat(group.len() + 1));
            for measure in measures(group.iter().map(|entry| &entry.2)) {
                out += &format!(
                    "| {measure} {}",
                    row(group.iter().map(|entry| entry.2.cell(measure)).collect())
                );
            }
        }
        out + "\n"
    }

    /// Replaces the generated part of `performance.md`, and keeps the prose around it.
    pub fn publish(&self, folder: &Path) -> String {
        let tables = self.tables();
        replace_between(&folder.join("performance.md"), BEGIN, END, &tables);
        std::fs::write(folder.join("performance.svg"), chart::draw(self)).expect("performance.svg");
        tables
    }

    /// The same for a part of a page that has only these scenarios.
    pub fn publish_scenarios(&self, page: &Path, subject: &str) -> String {
        let [begin, end] =
            [BEGIN, END].map(|mark| mark.replace(" -->", &format!(", on {subject} -->")));
        let tables = format!("{}Measured on {}.\n\n", self.scenarios(), hardware());
        replace_between(page, &begin, &end, &tables);
        tables
    }
}

fn replace_between(page: &Path, begin: &str, end: &str, text: &str) {
    let old = std::fs::read_to_string(page).unwrap_or_default();
    let (before, after) =
        (old.split(begin).next().unwrap_or_default(), old.split(end).nth(1).unwrap_or_default());
    std::fs::write(page, [before, begin, text, end, after].concat()).expect("a page of the manual");
}

fn judge(ratio: Option<f64>, target: f64) -> String {
    let decimals = if ratio < Some(0.1) { 3 } else { 2 };
    match ratio {
        None => String::new(),
        Some(ratio) if target == 0.0 => format!("{ratio:.decimals$}"),
        Some(ratio) if ratio <= target => format!("{ratio:.decimals$} ({target})"),
        Some(ratio) => format!("**{ratio:.decimals$} ({target}), missed**"),
    }
}

/// In the order in which they were first taken.
fn measures<'a>(all: impl IntoIterator<Item = &'a Samples>) -> Vec<&'static str> {
    let mut names = Vec::new();
    for (name, _) in all.into_iter().flat_map(|samples| &samples.0) {
        if !names.contains(name) {
            names.push(*name);
        }
    }
    names
}

pub fn services(count: usize) -> String {
    format!("{} Services", number(count as f64))
}

pub fn number(value: f64) -> String {
    match value.abs() {
        999.5.. => format!("{},{:03}", value.round() as u64 / 1000, value.round() as u64 % 1000),
        size if size >= 20.0 || value.fract() == 0.0 => format!("{value:.0}"),
        1.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

fn hardware() -> String {
    let cpu = lab::sh("lscpu | sed -n 's/^Model name: *//p' | head -n 1");
    let (kernel, iptables) =
        (lab::sh("uname -r | cut -d. -f1,2"), lab::sh("iptables-legacy --version | cut -d' ' -f2"));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    format!(
        "{cores} cores of {}, Linux {}, iptables {}",
        cpu.trim(),
        kernel.trim(),
        iptables.trim()
    )
}
