//! The files that `setup` writes.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use model::objects::short_hash;

use super::{about, read_if_present};
use crate::cli::Error;
use crate::cli::environment::{self, ARGUMENTS_VARIABLE, PATH};
use crate::config::Values;

const PACKAGED: &str = include_str!("../../../cross/package/environment/kubeadm");
const HEAD: &str = "# The flags of edge-kube-proxy(8). Restart the service after a change.\n\
                    # `edge-kube-proxy setup` wrote this file, and leaves it alone once it has been edited.\n";

/// What the environment file holds.
pub enum Saved {
    /// There is no file, or it is as the package installs it.
    Nothing,
    BySetup(Values),
    Edited,
}

impl Saved {
    pub fn read() -> Result<Saved, Error> {
        let Some(text) = read_if_present(PATH)?.filter(|text| text != PACKAGED) else {
            return Ok(Saved::Nothing);
        };
        match environment::flags_in(&text) {
            Some(flags) if text.lines().last().map(with_checksum).as_ref() == Some(&text) => {
                Ok(Saved::BySetup(flags?))
            }
            _ => Ok(Saved::Edited),
        }
    }
}

/// The whole file for this assignment. By the checksum, a later run knows that nobody has edited it.
fn with_checksum(assignment: &str) -> String {
    format!("{HEAD}# Checksum: {:08x}\n{assignment}\n", short_hash(assignment))
}

pub struct File {
    pub path: PathBuf,
    pub text: String,
    pub is_secret: bool,
}

impl File {
    pub fn environment(arguments: &[String]) -> Result<File, Error> {
        // systemd splits the variable into words, and reads quotes and escapes in it.
        let is_plain =
            |it: char| !it.is_whitespace() && !it.is_control() && !"\"'\\$`".contains(it);
        if let Some(odd) = arguments.iter().find(|argument| !argument.chars().all(is_plain)) {
            return Err(Error::Usage(format!(
                "{odd:?} has a space, a quote or the like, which {PATH} cannot hold"
            )));
        }
        let text = with_checksum(&format!("{ARGUMENTS_VARIABLE}=\"{}\"", arguments.join(" ")));
        // The URL in `--master` may hold a password.
        Ok(File { path: PATH.into(), is_secret: text.contains('@'), text })
    }

    pub fn backup() -> Result<File, Error> {
        let text = read_if_present(PATH)?.unwrap_or_default();
        Ok(File { path: format!("{PATH}.old").into(), text, is_secret: true })
    }

    pub fn differs(&self) -> bool {
        !fs::read(&self.path).is_ok_and(|bytes| bytes == self.text.as_bytes())
    }

    /// A power cut leaves either the old file or the new one.
    pub fn write(&self) -> Result<(), Error> {
        let write = || -> io::Result<()> {
            let draft = self.path.with_added_extension("draft");
            self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let _left_by_a_crash = fs::remove_file(&draft);
            let mode = if self.is_secret { 0o600 } else { 0o644 };
            let mut file =
                fs::File::options().write(true).create_new(true).mode(mode).open(&draft)?;
            file.write_all(self.text.as_bytes())?;
            file.sync_all()?;
            fs::rename(&draft, &self.path)
        };
        write().map_err(|error| about(&self.path, error))
    }
}
