//! Flags and a KubeProxyConfiguration file become one [`Config`].
//!
//! [`table`] describes each setting once. The flag parser, the file reader, the help text,
//! `/configz` and the manual's reference all work from it.

mod completions;
mod describe;
pub mod duration;
mod error;
mod file;
mod flags;
pub mod kube_proxy;
mod settings;
pub mod table;
mod values;

pub use completions::completions;
pub use describe::help;
pub use error::Error;
pub use flags::{COMMANDS, Command, Invocation, edit_distance};
pub use settings::Config;
pub use values::Values;

/// Combines the flags with the `--config` file, if there is one. It also returns the warnings to
/// log.
pub fn load(flags: &Values) -> Result<(Config, Vec<String>), Error> {
    match flags.text("config") {
        "" => combine(flags, None),
        path => {
            let text = crate::document::read_text(path.as_ref(), crate::document::MIB)
                .map_err(|cause| Error::from(cause).within(format!("--config {path}")))?;
            combine(flags, Some(&text))
        }
    }
}

/// Does the same as [`load`], for a config file that has already been read.
pub fn combine(flags: &Values, file: Option<&str>) -> Result<(Config, Vec<String>), Error> {
    let mut warnings = flags.ignored_flags().into_iter().collect();
    let values = match file {
        Some(text) => file::apply(flags, text, &mut warnings)?,
        None if flags.is_given("set") => return Err(Error::NeedsConfig.within("--set")),
        None => flags.clone(),
    };
    Ok((Config::new(values, &mut warnings)?, warnings))
}
