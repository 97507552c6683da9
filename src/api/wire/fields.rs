//! Field types shared by all objects. They borrow from the JSON, and take null as absent.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;

use model::net::Protocol;
use serde::de::{self, IgnoredAny, Visitor};
use serde::{Deserialize, Deserializer};

use super::ValidationError;
use crate::document::{parse_integer, parse_switch};

/// Any scalar, read as text. An unquoted name such as `8080` arrives as a number, and a quoted port
/// number arrives as a string.
#[derive(Default)]
pub struct Text<'a>(Cow<'a, str>);

impl Deref for Text<'_> {
    type Target = str;
    fn deref(&self) -> &str {
        &self.0
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Text<'a> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(TextVisitor).map(Text)
    }
}

struct TextVisitor;

impl<'de> Visitor<'de> for TextVisitor {
    type Value = Cow<'de, str>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a single value")
    }
    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(text.into())
    }
    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(text.to_owned().into())
    }
    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        Ok(number.to_string().into())
    }
    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
        Ok(number.to_string().into())
    }
    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self::Value, E> {
        Ok(number.to_string().into())
    }
    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self::Value, E> {
        Ok(if value { "true" } else { "false" }.into())
    }
    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok("".into())
    }
}

impl Text<'_> {
    /// Parses a port number. An absent value and 0 both give `None`.
    pub fn port(&self, field: &'static str) -> Result<Option<u16>, ValidationError> {
        match self.trim() {
            "" | "0" => Ok(None),
            text => parse_integer(text)
                .and_then(|port| port.try_into().ok())
                .filter(|port| *port != 0)
                .map(Some)
                .ok_or_else(|| ValidationError::value(field, text, "between 1 and 65535")),
        }
    }

    pub fn protocol(&self) -> Result<Protocol, ValidationError> {
        let text = if self.is_empty() { "tcp" } else { self.trim() };
        let known = Protocol::ALL.into_iter().find(|p| p.name().eq_ignore_ascii_case(text));
        known.ok_or_else(|| ValidationError::UnknownProtocol(text.into()))
    }

    /// Parses an endpoint's condition. An absent value gives `default`.
    pub fn condition(&self, default: bool) -> Result<bool, ValidationError> {
        let value = if self.is_empty() { Some(default) } else { parse_switch(self) };
        value.ok_or_else(|| ValidationError::value("condition", self, "true or false"))
    }
}

/// Whether a label is present. Its value does not matter.
#[derive(Default)]
pub struct Marker(pub bool);

impl<'de> Deserialize<'de> for Marker {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        IgnoredAny::deserialize(from).map(|_| Marker(true))
    }
}

/// A list or mapping for which null means empty.
#[derive(Default)]
pub struct Nullable<T>(pub T);

pub type List<T> = Nullable<Vec<T>>;

impl<T> Deref for Nullable<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<'de, T: Default + Deserialize<'de>> Deserialize<'de> for Nullable<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(Nullable(Option::deserialize(from)?.unwrap_or_default()))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
pub struct Metadata<'a> {
    pub name: Text<'a>,
    pub namespace: Text<'a>,
    pub deletion_timestamp: Text<'a>,
    pub labels: Nullable<Labels<'a>>,
    pub annotations: Nullable<Annotations<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
pub struct Labels<'a> {
    #[serde(rename = "kubernetes.io/service-name")]
    pub service_name: Text<'a>,
    #[serde(rename = "topology.kubernetes.io/zone")]
    pub zone: Text<'a>,
    #[serde(rename = "service.kubernetes.io/headless")]
    pub headless: Marker,
    #[serde(rename = "service.kubernetes.io/service-proxy-name")]
    pub proxy_name: Marker,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
pub struct Annotations<'a> {
    #[serde(rename = "endpoints.kubernetes.io/last-change-trigger-time")]
    pub trigger_time: Text<'a>,
}
