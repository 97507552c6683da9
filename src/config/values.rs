//! The values that flags and the config file gave, kept as validated text.

use std::collections::{BTreeMap, BTreeSet};

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::table::{self, Setting, ValueType};
use super::{Error, duration};
use crate::document::{parse_integer, parse_switch};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Values {
    given: BTreeMap<String, String>,
    /// The keys whose values came from the `--config` file.
    from_file: BTreeSet<String>,
}

impl Values {
    /// Validates `text` for the setting's type, and stores it in a canonical spelling.
    pub(super) fn set(&mut self, setting: &Setting, text: &str) -> Result<(), Error> {
        let text = text.trim();
        let not = |what: &str| Error::not(text, what);
        let checked = match setting.kind {
            ValueType::Switch => {
                parse_switch(text).ok_or_else(|| not("true or false"))?.to_string()
            }
            ValueType::Integer => {
                parse_integer(text).ok_or_else(|| not("a whole number"))?.to_string()
            }
            ValueType::Number => text.parse::<f64>().map_err(|_| not("a number"))?.to_string(),
            ValueType::Duration => duration::format(duration::parse(text)?),
            ValueType::Text(_) => text.to_owned(),
            ValueType::List(_) | ValueType::Gates => match self.given.get(setting.key()) {
                Some(earlier) => format!("{earlier},{text}"),
                None => text.to_owned(),
            },
        };
        self.given.insert(setting.key().to_owned(), checked);
        Ok(())
    }

    /// Sets a flag as the command line would, but replaces a list and does not add to it.
    pub fn give(&mut self, flag: &str, text: &str) -> Result<(), Error> {
        let setting = table::find(flag).ok_or_else(|| Error::not(flag, "a flag"))?;
        self.remove(flag);
        self.set(setting, text).map_err(|cause| self.error(flag, cause))
    }

    pub(super) fn note_from_file(&mut self, key: &str) {
        self.from_file.insert(key.to_owned());
    }

    pub fn remove(&mut self, key: &str) {
        self.given.remove(key);
    }

    /// Copies every value that `other` was given, replacing any that is already here.
    pub fn overlay(&mut self, other: &Values) {
        self.from_file.retain(|key| !other.is_given(key));
        self.given.extend(other.given.clone());
    }

    pub fn is_given(&self, key: &str) -> bool {
        self.given.contains_key(key)
    }

    /// The value that was given for `key`, or its default.
    pub fn text(&self, key: &str) -> &str {
        debug_assert!(table::find(key).is_some(), "{key} is not in the table of settings");
        match self.given.get(key) {
            Some(text) => text,
            None => table::find(key).map_or("", |setting| setting.default),
        }
    }

    pub fn switch(&self, key: &str) -> bool {
        self.text(key) == "true"
    }

    pub fn duration(&self, key: &str) -> Duration {
        duration::parse(self.text(key)).unwrap_or_default()
    }

    pub fn path(&self, key: &str) -> Option<PathBuf> {
        Some(self.text(key)).filter(|text| !text.is_empty()).map(PathBuf::from)
    }

    pub fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        self.text(key).split(',').map(str::trim).filter(|item| !item.is_empty())
    }

    pub fn integer(&self, key: &str, range: RangeInclusive<i32>) -> Result<i32, Error> {
        let text = self.text(key);
        text.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
            self.error(key, Error::OutOfRange(text.into(), *range.start(), *range.end()))
        })
    }

    /// An error that names the flag, or the file and field, which gave `key` its value.
    pub fn error(&self, key: &str, cause: Error) -> Error {
        match table::find(key).filter(|_| self.from_file.contains(key)) {
            Some(setting) => cause.within(setting.field).within(self.text("config")),
            None => cause.within(format!("--{key}")),
        }
    }

    /// An error which says that `text`, all or part of the value of `key`, is not as `expected`.
    pub fn invalid(&self, key: &str, text: &str, expected: &str) -> Error {
        self.error(key, Error::not(text, expected))
    }

    /// One warning for all the flags that have no effect.
    pub(super) fn ignored_flags(&self) -> Option<String> {
        let ignored = table::SETTINGS.iter().filter(|s| s.is_ignored() && self.is_given(s.key()));
        let names: Vec<_> = ignored.map(|setting| format!("--{}", setting.flag)).collect();
        (!names.is_empty())
            .then(|| format!("ignoring flags that have no effect here: {}", names.join(", ")))
    }
}
