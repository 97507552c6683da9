//! Field types shared by all objects. They take null as absent.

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
pub struct Text(String);

impl Deref for Text {
    type Target = str;
    fn deref(&self) -> &str {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(TextVisitor).map(Text)
    }
}

struct TextVisitor;

impl Visitor<'_> for TextVisitor {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a single value")
    }
    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(text.into())
    }
    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        Ok(number.to_string())
    }
    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
        Ok(number.to_string())
    }
    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self::Value, E> {
        Ok(number.to_string())
    }
    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self::Value, E> {
        Ok(value.to_string())
    }
    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok("".into())
    }
}

impl Text {
    /// Parses a port number. An absent value and 0 both give `None`.
    pub fn port(&self, field: &'static str) -> Result<Option<u16>, ValidationError> {
        match self.trim() {
            "" | "0" => Ok(None),
            text => parse_integer(text)
                .and_then(|port| port.try_into().ok())
                .filter(|port| *port != 0)
                .map(Some)
                .ok_or_else(|| {
                    ValidationError::BadValue(field, text.into(), "between 1 and 65535")
                }),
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
        value.ok_or_else(|| ValidationError::BadValue("condition", self.0.clone(), "true or false"))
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

/// A port of a Service, an EndpointSlice or an Endpoints object.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a port")]
pub struct Port {
    pub name: Text,
    pub protocol: Text,
    pub port: Text,
    pub node_port: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: Text,
    pub namespace: Text,
    pub deletion_timestamp: Text,
    pub labels: Nullable<Labels>,
    pub annotations: Nullable<Annotations>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Labels {
    #[serde(rename = "kubernetes.io/service-name")]
    pub service_name: Text,
    #[serde(rename = "topology.kubernetes.io/zone")]
    pub zone: Text,
    #[serde(rename = "service.kubernetes.io/headless")]
    pub headless: Marker,
    #[serde(rename = "service.kubernetes.io/service-proxy-name")]
    pub proxy_name: Marker,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Annotations {
    #[serde(rename = "endpoints.kubernetes.io/last-change-trigger-time")]
    pub trigger_time: Text,
}
