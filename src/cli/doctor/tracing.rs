//! Finds the rule or policy that drops a pod's packets, by sending some and watching the firewall.

use std::collections::BTreeMap;
use std::time::Duration;

use model::firewall::Tables;
use model::net::Family;
use model::settings::Backend;
use rules::iptables::{BUILT_IN, ParsedRule, UNREAD};

use super::connection::Connection;
use super::drop_rule::{DropRule, Rule, Tool};
use crate::dataplane::iptables::system::System;
use crate::dataplane::iptables::system::nft::trace::{self, Dropped};
use crate::host::process::{self, Job};
use crate::host::xtables::IPTABLES_TABLES;

/// Long enough for a reply to come back from another node, and be dropped here.
const TRACE_TIME: Duration = Duration::from_millis(400);
/// Enough packets to stand out from whatever else a rule drops.
const BURST: u64 = 16;

pub async fn find_drop_rule(system: &System, connection: Connection<'_>) -> Option<DropRule> {
    let family = Family::of(connection.to.ip());
    match in_nf_tables(connection) {
        Some(dropped) => Some(describe_drop(system, family, dropped).await),
        None => in_legacy(system, Tables { backend: Backend::Legacy, family }, connection).await,
    }
}

fn in_nf_tables(connection: Connection) -> Option<Dropped> {
    let socket = connection.prepare().ok()?;
    let traced = trace::find_drop(socket.client()?, || drop(socket.run(TRACE_TIME)));
    traced.inspect_err(|error| log::debug!("cannot trace in nf_tables: {error}")).ok()?
}

/// Describes the rule in the syntax of the tool that wrote it, if that tool is installed.
async fn describe_drop(system: &System, family: Family, dropped: Dropped) -> DropRule {
    let Dropped { family: table_family, table, chain, rule } = dropped;
    let tables = Tables { backend: Backend::Nft, family };
    // nft's own examples name their chains `forward`, also in a table `ip filter`.
    let is_native_name =
        BUILT_IN.iter().any(|name| *name != chain && name.eq_ignore_ascii_case(&chain));
    system.find_tools().await;
    let is_iptables = table_family.starts_with("ip")
        && IPTABLES_TABLES.contains(&&*table)
        && !is_native_name
        && system.has_tool(tables);
    let tool = match is_iptables {
        true => Tool::Iptables(system.command(tables)),
        false => Tool::Nft(table_family),
    };
    let Some(rule) = rule else { return DropRule { tool, table, chain, rule: None } };
    let printed = match &tool {
        Tool::Iptables(command) => {
            let arguments = ["-t", &table, "-S", &chain, &rule.position.to_string()];
            let prefix = format!("-A {chain} ");
            find_line(command, &arguments, |line| line.strip_prefix(&prefix)).await
        }
        Tool::Nft(_) => {
            let suffix = format!(" # handle {}", rule.handle);
            let arguments = ["--handle", "list", "chain", table_family, &table, &chain];
            find_line("nft", &arguments, |line| line.trim().strip_suffix(&suffix)).await
        }
    };
    let decoded = || (is_iptables && !rule.text.contains(UNREAD)).then(|| rule.text.trim().into());
    let (position, is_last, handle) = (rule.position, rule.is_last, rule.handle);
    let text = printed.or_else(decoded).unwrap_or_default();
    DropRule { tool, table, chain, rule: Some(Rule { position, is_last, handle, text }) }
}

async fn find_line(
    program: &str,
    arguments: &[&str],
    pick: impl Fn(&str) -> Option<&str>,
) -> Option<String> {
    let (program, deadline) = (&process::find_program(program)?, Duration::from_secs(5));
    let job = Job { program, arguments, deadline, idle_limit: deadline, isolated: false };
    let mut found = None;
    let mut note = |line: &str| found = found.take().or_else(|| pick(line).map(String::from));
    job.run(&mut std::iter::empty(), &mut note).await.ok()?;
    found
}

/// iptables-legacy cannot trace a packet for us, but it counts packets at every rule. So this sends
/// a burst, and compares the counts with those of a quiet interval.
async fn in_legacy(
    system: &System,
    tables: Tables,
    connection: Connection<'_>,
) -> Option<DropRule> {
    let before = Counts::read(system, tables).await.filter(|it| !it.drop_counts.is_empty())?;
    tokio::time::sleep(TRACE_TIME).await;
    let quiet = Counts::read(system, tables).await?;
    for _ in 0..BURST {
        let _no_answer = connection.prepare().ok()?.run(Duration::from_millis(1));
    }
    tokio::time::sleep(TRACE_TIME).await;
    let Counts { drop_counts, lengths, .. } = Counts::read(system, tables).await?;
    let excess = |(key, packets): (&RuleKey, &u64)| {
        let (first, second) = (before.drop_counts.get(key)?, quiet.drop_counts.get(key)?);
        let excess = packets.checked_sub(*second)?.checked_sub(second.checked_sub(*first)?)?;
        (excess >= BURST / 2).then(|| (excess.abs_diff(BURST), key.clone()))
    };
    let (_, (table, chain, position, text)) = drop_counts.iter().filter_map(excess).min()?;
    let is_last = lengths.get(&(table.clone(), chain.clone())) == Some(&position);
    let rule = (position > 0).then_some(Rule { position, is_last, handle: 0, text });
    Some(DropRule { tool: Tool::Iptables(system.command(tables)), table, chain, rule })
}

/// A table, a chain, and a rule's position and text. The policy is at position 0.
type RuleKey = (String, String, usize, String);

#[derive(Default)]
struct Counts {
    /// The packet count of each rule or policy that drops or rejects.
    drop_counts: BTreeMap<RuleKey, u64>,
    lengths: BTreeMap<(String, String), usize>,
    table: String,
}

impl Counts {
    async fn read(system: &System, tables: Tables) -> Option<Counts> {
        let mut counts = Counts::default();
        let mut each_line = |line: &str| counts.read_line(line).unwrap_or_default();
        system.print(tables, true, &mut each_line).await.ok()?;
        Some(counts)
    }

    fn read_line(&mut self, line: &str) -> Option<()> {
        let packets = |counters: &str| counters.strip_prefix('[')?.split(':').next()?.parse().ok();
        if let Some(table) = line.strip_prefix('*') {
            self.table = table.into();
        } else if let Some(declaration) = line.strip_prefix(':') {
            let (chain, counters) = declaration.split_once(" DROP ")?;
            self.drop_counts
                .insert((self.table.clone(), chain.into(), 0, String::new()), packets(counters)?);
        } else {
            let (counters, rule) = line.split_once(" -A ")?;
            let (chain, text) = rule.split_once(' ').unwrap_or((rule, ""));
            let length = self.lengths.entry((self.table.clone(), chain.into())).or_default();
            *length += 1;
            if ["DROP", "REJECT"].contains(&ParsedRule::of(text).target) {
                let key = (self.table.clone(), chain.into(), *length, text.into());
                self.drop_counts.insert(key, packets(counters)?);
            }
        }
        Some(())
    }
}
