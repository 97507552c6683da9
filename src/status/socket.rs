//! The root-only socket through which the commands learn what the running proxy knows.
//! It takes no input: a client connects, and reads one line of [`ProxyState`] and then a snapshot.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use control::{FINDING_KINDS, Origin, Reason};
use model::failover::Finding;
use model::firewall::Engine;
use model::kernel::Capabilities;
use model::net::PerFamily;
use model::objects::Object;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;

use super::http::Task;
use super::{Status, other_proxy};
use crate::api::snapshot::Snapshot;
use crate::config::Values;

const DIRECTORY: &str = "/run/edge-kube-proxy";
/// The name in `/proc/PID/comm`. It has 15 bytes, which is the most that the kernel keeps.
pub const PROCESS_NAME: &str = "edge-kube-proxy";
const DEADLINE: Duration = Duration::from_secs(10);

/// The format may change in any release. An answer with other fields is refused, and not misread.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProxyState {
    pub pid: u32,
    /// The proxy's working directory, against which relative paths in `values` are resolved.
    pub directory: PathBuf,
    pub values: Values,
    pub standby: Option<String>,
    pub engine: Option<Engine>,
    pub engine_reason: Option<String>,
    pub uptime: f64,
    pub capabilities: PerFamily<Capabilities>,
    pub origin: Origin,
    pub data_age: f64,
    problems: Vec<(Reason, String)>,
    pub findings: Vec<ReportedFinding>,
    /// The endpoints that have never answered a probe.
    pub unprobeable: Vec<SocketAddr>,
    /// The proxy is active, but its liveness check fails.
    pub is_unhealthy: bool,
    /// The proxy has only just started, and is still getting its objects or writing its rules.
    pub is_starting: bool,
    pub is_in_pod: bool,
    /// The proxy runs in another mount namespace than the client, so the paths in `values` are
    /// useless to the client.
    #[serde(skip)]
    pub is_in_other_mount_ns: bool,
}

/// One of failover's findings.
#[derive(Serialize, Deserialize)]
pub struct ReportedFinding {
    pub finding: Finding,
    /// One of [`FINDING_KINDS`].
    pub kind: String,
    pub description: String,
    /// When it was made, in seconds since 1970.
    pub since: f64,
}

impl ProxyState {
    pub fn new(status: &Status) -> ProxyState {
        let (control, problems) = (&status.control, status.records.problems.messages());
        let probed = |family| control.probe(family).map(|probe| probe.capabilities());
        let is_unhealthy = control.other_proxy().is_none() && !control.is_live(status.now);
        ProxyState {
            pid: std::process::id(),
            directory: std::env::current_dir().unwrap_or_default(),
            values: status.config.values.clone(),
            standby: control.other_proxy().map(|other_proxy| other_proxy.to_string()),
            engine: control.engine(),
            engine_reason: control.engine_reason().map(|reason| reason.to_string()),
            uptime: (status.now - control.started()).as_secs_f64(),
            capabilities: PerFamily::new(|family| probed(family).unwrap_or_default()),
            origin: control.origin(),
            data_age: control.data_age(status.now).as_secs_f64(),
            problems: problems.map(|(reason, text)| (reason, text.into())).collect(),
            findings: Vec::from_iter(control.findings().iter().map(|entry| ReportedFinding {
                finding: entry.finding.clone(),
                kind: FINDING_KINDS[entry.kind()].into(),
                description: entry.describe(),
                since: status.wall_time(Some(entry.since)),
            })),
            unprobeable: control.unprobeable().collect(),
            is_unhealthy,
            is_starting: control.is_starting(status.now),
            is_in_pod: crate::host::is_in_pod(),
            is_in_other_mount_ns: false,
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = (Reason, &str)> {
        self.problems.iter().map(|(reason, text)| (*reason, text.as_str()))
    }
}

/// The path includes the network namespace, because each namespace can have a proxy of its own.
fn socket_path() -> PathBuf {
    let namespace = fs::metadata("/proc/self/ns/net").map_or(0, |metadata| metadata.ino());
    Path::new(DIRECTORY).join(format!("{namespace}.sock"))
}

/// Whether an edge-kube-proxy listens on the socket.
pub fn is_taken() -> io::Result<bool> {
    // Connect without blocking, because a stopped proxy with a full backlog would block the call
    // for ever.
    let connect = || {
        let socket = socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        socket.connect(&socket2::SockAddr::unix(socket_path())?)
    };
    match connect() {
        Ok(()) => Ok(true),
        Err(error) if other_proxy::is_shortage(&error) => Err(error),
        Err(error) => Ok(error.kind() == io::ErrorKind::WouldBlock),
    }
}

pub struct Opened {
    _task: Task,
}

impl Drop for Opened {
    fn drop(&mut self) {
        let _best_effort = fs::remove_file(socket_path());
    }
}

pub fn listen(describe: impl Fn() -> (ProxyState, Vec<Object>) + 'static) -> io::Result<Opened> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(DIRECTORY)?;
    let path = socket_path();
    let _left_by_a_crash = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    let serve = async move {
        loop {
            let Ok((mut client, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            };
            let reply = async {
                // Write one byte first. That fails if the client only checked that a proxy runs and
                // has hung up, which saves building the reply.
                client.write_all(b" ").await?;
                let (report, objects) = describe();
                let mut bytes = serde_json::to_vec(&report)?;
                bytes.push(b'\n');
                Snapshot::new(String::new(), "", objects).write(&mut bytes)?;
                client.write_all(&bytes).await
            };
            let _client_left = tokio::time::timeout(DEADLINE, reply).await;
        }
    };
    Ok(Opened { _task: Task(tokio::task::spawn_local(serve)) })
}

/// Asks the running proxy for its state and objects. It returns `None` if no proxy runs, or if this
/// user may not connect. If proxies run both on the host and in a pod, the active one is preferred.
pub fn ask() -> io::Result<Option<(ProxyState, Vec<Object>)>> {
    let mut found = ask_at(&socket_path())?;
    for pid in other_proxy::processes_named(PROCESS_NAME) {
        if found.as_ref().is_some_and(|(state, _)| state.standby.is_none()) {
            break;
        }
        // Trust only a process and socket that root owns. Any user can give a process this name,
        // and the caller takes its settings from the answer.
        let is_roots = |found: io::Result<fs::Metadata>| found.is_ok_and(|it| it.uid() == 0);
        let path = PathBuf::from(format!("/proc/{pid}/root{}", socket_path().display()));
        if is_roots(fs::metadata(format!("/proc/{pid}")))
            && is_roots(fs::symlink_metadata(&path))
            && let Some((state, objects)) = ask_at(&path)?
            && (found.is_none() || state.standby.is_none())
        {
            // A proxy on the host may have opened its socket just after our first try.
            let file = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
            let is_in_other_mount_ns = file(&path) != file(&socket_path());
            found = Some((ProxyState { pid, is_in_other_mount_ns, ..state }, objects));
        }
    }
    Ok(found)
}

fn ask_at(path: &Path) -> io::Result<Option<(ProxyState, Vec<Object>)>> {
    let Ok(stream) = std::os::unix::net::UnixStream::connect(path) else { return Ok(None) };
    stream.set_read_timeout(Some(DEADLINE))?;
    let (mut reader, mut line) = (BufReader::new(stream), String::new());
    reader.read_line(&mut line)?;
    Ok(Some((parse_state(&line)?, Snapshot::read(&mut reader)?.objects)))
}

fn parse_state(line: &str) -> io::Result<ProxyState> {
    serde_json::from_str(line).map_err(|error| match error.is_data() {
        true => io::Error::other(
            "it is another release than this program; restart it, or use its own binary",
        ),
        false => error.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_answer_in_another_format_is_blamed_on_the_release() {
        let is_blamed = |line| parse_state(line).err().unwrap().to_string().contains("release");
        assert!(is_blamed(r#" {"pid": 1, "backend": null, "is_native": true}"#));
        assert!(!is_blamed(r#" {"pid": 1, "#));
    }
}
