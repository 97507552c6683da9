//! The commands. Exit codes are chosen here and nowhere else.

mod cleanup;
mod doctor;
mod environment;
mod explain;
mod inspection;
mod probe;
mod render;
mod setup;
mod sources;
mod status;
mod subject;
mod terminal;

use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use crate::config::{self, Command, Config, Invocation, Values};
use crate::daemon::{self, Ending};
use crate::host::sysctl;
use crate::logging::{self, Style};

#[derive(Debug)]
enum Error {
    /// Bad usage or configuration.
    Usage(String),
    Failed(String),
    /// The command has printed why Services cannot work.
    Verdict,
}

impl From<config::Error> for Error {
    fn from(error: config::Error) -> Error {
        Error::Usage(error.to_string())
    }
}

pub fn main() -> ExitCode {
    let (code, message) = match run() {
        Ok(()) => (0, None),
        Err(Error::Verdict) => (1, None),
        Err(Error::Failed(message)) => (1, Some(message)),
        Err(Error::Usage(message)) => (2, Some(message)),
    };
    logging::start(Style::Command, 0, true);
    if let Some(message) = message.as_ref().filter(|_| std::env::args_os().any(|it| it == "--json"))
    {
        let _reported_below = terminal::print_json(&serde_json::json!({"error": message}));
    }
    message.into_iter().for_each(|message| log::error!("{message}"));
    logging::finish();
    ExitCode::from(code)
}

fn run() -> Result<(), Error> {
    let Invocation { command, mut flags } = Invocation::parse(std::env::args_os().skip(1))?;
    match &command {
        Command::Help(topic) => return terminal::print(&config::help(topic)),
        Command::Completions(shell) => return terminal::print(&config::completions(shell)?),
        Command::Version => {
            return terminal::print(concat!("edge-kube-proxy ", env!("CARGO_PKG_VERSION"), "\n"));
        }
        _ => {}
    }
    // If we were started under the name `kube-proxy`, another proxy would take us for one, and
    // `doctor` would not find our pod.
    let _best_effort = std::fs::write("/proc/self/comm", crate::status::socket::PROCESS_NAME);
    // A snapshot is replayed as the node that wrote it.
    let node = flags.path("from-file").and_then(|path| crate::api::file::node_of_snapshot(&path));
    if let Some(node) = node.filter(|_| !flags.is_given("hostname-override")) {
        flags.give("hostname-override", &node)?;
    }
    let (settings, warnings) = config::load(&flags)?;
    let style = match command {
        _ if settings.json_logs => Style::Json,
        Command::Run => Style::Text,
        _ => Style::Command,
    };
    logging::start(style, settings.verbosity, !matches!(command, Command::Run));
    warnings.iter().for_each(|warning| log::warn!("{warning}"));

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::Failed(format!("cannot start: {error}")))?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        match command {
            Command::Run => proxy(settings, flags).await,
            Command::Setup => setup::run(&settings, &flags).await,
            Command::Status => status::run(&flags),
            Command::Probe => probe::run(&settings).await,
            Command::Doctor(service) => doctor::run(service, &flags).await,
            Command::Explain(target) => explain::run(&target, &flags).await,
            Command::Cleanup => cleanup::run(&settings).await,
            _ => render::run(settings, &flags),
        }
    })
}

async fn proxy(settings: Config, flags: Values) -> Result<(), Error> {
    if let Some(path) = settings.values.path("write-config-to") {
        let written = std::fs::write(&path, settings.to_yaml());
        return written.map_err(|error| {
            Error::Failed(format!("--write-config-to {}: {error}", path.display()))
        });
    }
    if settings.values.switch("init-only") {
        crate::host::modules::load("nf_conntrack").await;
        sysctl::tune_conntrack(&settings.conntrack)
            .iter()
            .for_each(|refusal| log::warn!("{refusal}; set it on the host"));
        return Ok(());
    }
    // Read the path now, since after an upgrade it would name the deleted file.
    let program = std::env::current_exe().unwrap_or_else(|_| "/proc/self/exe".into());
    match daemon::run(settings, flags).await {
        Ok(Ending::Signal) => Ok(()),
        Ok(Ending::Reload) => {
            logging::finish();
            let error =
                std::process::Command::new(program).args(std::env::args_os().skip(1)).exec();
            Err(Error::Failed(format!("cannot restart with the new config: {error}")))
        }
        Err(daemon::Error::Fatal(control::Fatal::BadSource(failure))) => {
            Err(Error::Usage(failure.message))
        }
        Err(error) => Err(Error::Failed(error.to_string())),
    }
}
