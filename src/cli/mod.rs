//! The commands. Exit codes are chosen here and nowhere else.

mod cleanup;
mod doctor;
mod explain;
mod probe;
mod render;
mod situation;
mod terminal;

use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use crate::config::{self, Command, Invocation, Settings, Values};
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
        Ok(()) => return ExitCode::SUCCESS,
        Err(Error::Verdict) => return ExitCode::FAILURE,
        Err(Error::Failed(message)) => (1, message),
        Err(Error::Usage(message)) => (2, message),
    };
    logging::start(Style::Command, 0);
    log::error!("{message}");
    ExitCode::from(code)
}

fn run() -> Result<(), Error> {
    let Invocation { command, flags } = Invocation::parse(std::env::args_os().skip(1))?;
    match &command {
        Command::Help(topic) => return terminal::print(&config::help(topic)),
        Command::Version => {
            return terminal::print(concat!("edge-kube-proxy ", env!("CARGO_PKG_VERSION"), "\n"));
        }
        _ => {}
    }
    let (settings, warnings) = config::load(&flags)?;
    let style = match command {
        _ if settings.json_logs => Style::Json,
        Command::Run => Style::Text,
        _ => Style::Command,
    };
    logging::start(style, settings.verbosity);
    warnings.iter().for_each(|warning| log::warn!("{warning}"));

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_stack_size(1 << 19)
        .build();
    let runtime = runtime.map_err(|error| Error::Failed(format!("cannot start: {error}")))?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, async {
        match command {
            Command::Probe => probe::run(&settings).await,
            Command::Doctor => doctor::run(&flags).await,
            Command::Explain(target) => explain::run(&target, &flags).await,
            Command::Render => render::run(&settings),
            Command::Cleanup => cleanup::run(&settings).await,
            _ => proxy(settings, flags).await,
        }
    });
    // A thread stuck on a dead disk must not keep the process alive.
    runtime.shutdown_background();
    outcome
}

async fn proxy(settings: Settings, flags: Values) -> Result<(), Error> {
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
            .for_each(|(_, refusal)| log::warn!("{refusal}"));
        return Ok(());
    }
    // Taken now: after an upgrade has replaced the file, this would name the deleted one.
    let program = std::env::current_exe().unwrap_or_else(|_| "/proc/self/exe".into());
    match daemon::run(settings, flags).await {
        Ok(Ending::Signal) => Ok(()),
        Ok(Ending::Reload) => {
            let error =
                std::process::Command::new(program).args(std::env::args_os().skip(1)).exec();
            Err(Error::Failed(format!("cannot restart with the new config: {error}")))
        }
        Err(daemon::Error::Configuration(message)) => Err(Error::Usage(message)),
        Err(daemon::Error::Failed(message)) => Err(Error::Failed(message)),
    }
}
