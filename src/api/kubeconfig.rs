//! How to reach the API server: from a kubeconfig, `--master`, or the pod's service account.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use model::settings::Settings;
use model::source::{Cause, Failure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::http::Uri;

use super::AccessError;
use super::url::Url;
use crate::document::{self, MIB};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// What is escaped when a key of `as-user-extra` becomes part of a header's name.
const ESCAPED_IN_HEADER: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
/// The fields of a cluster or user that hold a single value.
#[rustfmt::skip]
const TEXT_FIELDS: [&str; 17] = [
    "server", "tls-server-name", "insecure-skip-tls-verify", "certificate-authority",
    "certificate-authority-data", "proxy-url", "disable-compression", "client-certificate",
    "client-certificate-data", "client-key", "client-key-data", "token", "tokenFile", "username",
    "password", "as", "as-uid",
];

/// Where the connection settings come from. They are read again for every request, so that rotated
/// credentials take effect.
#[derive(Clone)]
pub struct Location {
    pub kubeconfig: Option<PathBuf>,
    pub master: Option<String>,
}

/// PEM text, with the name of its source for error messages.
#[derive(Clone, PartialEq)]
pub struct Pem {
    pub origin: String,
    pub bytes: Vec<u8>,
}

/// The server's address, the TLS settings and the credentials, like client-go's `rest.Config`. It
/// does not implement `Debug`, because it holds secrets.
#[derive(Clone, Default, PartialEq)]
pub struct Access {
    /// Scheme, host, port and any path prefix, without a final slash.
    pub server: String,
    pub in_cluster: bool,
    pub authority: Option<Pem>,
    pub server_name: Option<String>,
    pub skip_verification: bool,
    pub disable_compression: bool,
    pub proxy_url: Option<String>,
    pub credential: Credential,
    pub exec: Option<Exec>,
    /// The `Impersonate-` headers of every request.
    pub impersonation: Vec<(String, String)>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Credential {
    /// The value of the `Authorization` header.
    pub authorization: Option<String>,
    pub certificate: Option<Pem>,
    pub key: Option<Pem>,
}

/// A program that prints an ExecCredential.
#[derive(Clone, PartialEq)]
pub struct Exec {
    pub command: PathBuf,
    pub arguments: Vec<String>,
    pub environment: Vec<(String, String)>,
    /// The value of `KUBERNETES_EXEC_INFO`.
    pub request: String,
    pub install_hint: Option<String>,
}

impl Location {
    pub fn of(settings: &Settings) -> Location {
        Location { kubeconfig: settings.kubeconfig.clone(), master: settings.master.clone() }
    }

    pub fn read(&self) -> Result<Access, Failure> {
        let master = self.master.as_deref();
        let access = match (&self.kubeconfig, master) {
            (Some(path), _) => {
                let text = match document::read_text(path, MIB) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        return Err(Cause::NoKubeconfig
                            .because(format!("{}: no such file yet", path.display())));
                    }
                    text => text.map_err(AccessError::from),
                };
                text.and_then(|text| parse(&text, path, master))
                    .map_err(|cause| cause.within(path.display()))
            }
            (None, Some(master)) => server_url(master, false)
                .map(|(server, authorization)| {
                    let credential = Credential { authorization, ..Credential::default() };
                    Access { server, credential, ..Access::default() }
                })
                .map_err(|cause| cause.within("--master")),
            (None, None) => in_cluster(),
        };
        Ok(access?)
    }
}

/// Reads the kubeconfig `text`, which was found at `path`.
pub fn parse(text: &str, path: &Path, master: Option<&str>) -> Result<Access, AccessError> {
    let config = document::to_mapping(text)?;
    let (cluster, user) = select(&config, master.is_some())?;
    // A list or a mapping in such a field would otherwise read as if the field were absent.
    let is_nested = |value: &Value| value.is_array() || value.is_object();
    if let Some(field) =
        TEXT_FIELDS.iter().find(|it| is_nested(&cluster[it]) || is_nested(&user[it]))
    {
        return Err(AccessError::NotText(field));
    }
    let (cluster, user) = (Section { fields: cluster, path }, Section { fields: user, path });

    let authority = cluster.pem("certificate-authority")?;
    let skip_verification = cluster.switch("insecure-skip-tls-verify")?;
    if skip_verification && authority.is_some() {
        return Err(AccessError::InsecureWithAuthority);
    }
    if user.fields.get("auth-provider").is_some() {
        return Err(AccessError::AuthProvider);
    }
    let mut credential = Credential {
        authorization: user.authorization()?,
        certificate: user.pem("client-certificate")?,
        key: user.pem("client-key")?,
    };
    let server =
        master.map(String::from).or(cluster.text("server")).ok_or(AccessError::NoServer)?;
    let has_tls = authority.is_some() || credential.certificate.is_some() || skip_verification;
    let (url, login) = server_url(&server, has_tls)?;
    let exec = user.exec(|| cluster.for_plugin(&server, authority.as_ref()))?;
    credential.authorization = credential.authorization.or(login.filter(|_| exec.is_none()));
    Ok(Access {
        server: url,
        in_cluster: false,
        server_name: cluster.text("tls-server-name"),
        skip_verification,
        disable_compression: cluster.switch("disable-compression")?,
        proxy_url: cluster.text("proxy-url"),
        impersonation: user.impersonation()?,
        exec,
        authority,
        credential,
    })
}

/// The cluster and the user of the current context.
fn select(config: &Value, has_master: bool) -> Result<(&Value, &Value), AccessError> {
    let find = |what: &'static str, name: &Value| {
        let entries = config[format!("{what}s")].as_array().map_or(&[][..], Vec::as_slice);
        match (scalar(name), entries) {
            (Some(name), _) => (entries.iter())
                .rfind(|entry| scalar(&entry["name"]).as_ref() == Some(&name))
                .map(|entry| &entry[what])
                .ok_or(AccessError::NoEntry(what, name)),
            (None, [only]) if what != "user" => Ok(&only[what]),
            (None, _) => Ok(&Value::Null),
        }
    };
    let context = find("context", &config["current-context"])?;
    if context.is_null() && !has_master {
        return Err(AccessError::NoContext);
    }
    Ok((find("cluster", &context["cluster"])?, find("user", &context["user"])?))
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().to_owned()).filter(|text| !text.is_empty()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// A `cluster` or `user` entry of the kubeconfig at `path`.
struct Section<'a> {
    fields: &'a Value,
    path: &'a Path,
}

impl Section<'_> {
    fn text(&self, field: &str) -> Option<String> {
        scalar(&self.fields[field])
    }

    fn switch(&self, field: &'static str) -> Result<bool, AccessError> {
        let value = self.text(field).map_or(Some(false), |text| document::parse_switch(&text));
        value.ok_or(AccessError::NotASwitch(field))
    }

    fn beside_kubeconfig(&self, name: &str) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(name)
    }

    /// Reads the file that `field` names, or decodes the base64 in `field-data`.
    fn pem(&self, field: &'static str) -> Result<Option<Pem>, AccessError> {
        match (self.text(field), self.text(&format!("{field}-data"))) {
            (Some(_), Some(_)) => Err(AccessError::FileAndData(field)),
            (Some(name), None) => read_pem(&self.beside_kubeconfig(&name)).map(Some),
            (None, Some(data)) => {
                let packed: String = data.split_whitespace().collect();
                let bytes = BASE64.decode(packed).map_err(|_| AccessError::NotBase64(field))?;
                let origin = format!("{}: {field}-data", self.path.display());
                Ok(Some(Pem { origin, bytes: document::decode(&bytes).into_bytes() }))
            }
            (None, None) => Ok(None),
        }
    }

    fn authorization(&self) -> Result<Option<String>, AccessError> {
        let from_file =
            self.text("tokenFile").map(|name| read_token(&self.beside_kubeconfig(&name)));
        match (from_file, self.text("token"), self.text("username")) {
            (Some(_), _, Some(_)) | (_, Some(_), Some(_)) => Err(AccessError::TokenAndUsername),
            (Some(Ok(authorization)), ..) => Ok(Some(authorization)),
            (_, Some(token), _) => bearer(&token).map(Some),
            (Some(Err(cause)), ..) => Err(cause),
            (None, None, Some(user)) => {
                let password = self.text("password").unwrap_or_default();
                Ok(Some(basic(user.as_bytes(), password.as_bytes())))
            }
            (None, None, None) => Ok(None),
        }
    }

    fn impersonation(&self) -> Result<Vec<(String, String)>, AccessError> {
        let mut headers = Vec::new();
        let mut add = |field, header: &str, values: &Value| {
            let values = match values {
                Value::Null => &[],
                Value::Array(values) => &values[..],
                value => std::slice::from_ref(value),
            };
            for value in values.iter().filter(|value| *value != "") {
                let text = scalar(value).filter(|text| !text.contains(char::is_control));
                let text = text.ok_or(AccessError::NotNames(field))?;
                headers.push((format!("impersonate-{header}"), text));
            }
            Ok::<_, AccessError>(())
        };
        for (field, header) in [("as", "user"), ("as-uid", "uid"), ("as-groups", "group")] {
            add(field, header, &self.fields[field])?;
        }
        if let Some(extra) = self.fields.get("as-user-extra") {
            for (key, values) in extra.as_object().ok_or(AccessError::ExtraNotAMapping)? {
                let key = utf8_percent_encode(key, ESCAPED_IN_HEADER);
                add("as-user-extra", &format!("extra-{key}"), values)?;
            }
        }
        match self.text("as") {
            None if !headers.is_empty() => Err(AccessError::ImpersonationWithoutUser),
            _ => Ok(headers),
        }
    }

    /// Describes this cluster for an `exec` plugin that sets `provideClusterInfo`.
    fn for_plugin(&self, server: &str, authority: Option<&Pem>) -> Value {
        let extensions = self.fields["extensions"].as_array().into_iter().flatten();
        let mut configs = extensions.filter(|it| it["name"] == "client.authentication.k8s.io/exec");
        let mut info = serde_json::json!({"server": server, "config": configs.next_back().map(|it| &it["extension"])});
        for field in ["tls-server-name", "proxy-url"] {
            self.text(field).into_iter().for_each(|text| info[field] = text.into());
        }
        for field in ["insecure-skip-tls-verify", "disable-compression"] {
            if matches!(self.switch(field), Ok(true)) {
                info[field] = true.into();
            }
        }
        authority
            .into_iter()
            .for_each(|pem| info["certificate-authority-data"] = BASE64.encode(&pem.bytes).into());
        info
    }

    fn exec(&self, cluster: impl FnOnce() -> Value) -> Result<Option<Exec>, AccessError> {
        let Some(exec) = self.fields.get("exec") else { return Ok(None) };
        let command = scalar(&exec["command"]).ok_or(AccessError::NoExecCommand)?;
        if exec["interactiveMode"] == "Always" {
            return Err(AccessError::InteractiveExec);
        }
        let items = |field: &str| exec[field].as_array().into_iter().flatten();
        let verbatim = |value: &Value| value.as_str().map(String::from).or(scalar(value));
        let mut request = serde_json::json!({
            "apiVersion": exec["apiVersion"], "kind": "ExecCredential", "spec": {"interactive": false},
        });
        if (Section { fields: exec, path: self.path }).switch("provideClusterInfo")? {
            request["spec"]["cluster"] = cluster();
        }
        Ok(Some(Exec {
            command: if command.contains('/') {
                self.beside_kubeconfig(&command)
            } else {
                command.into()
            },
            arguments: items("args").filter_map(verbatim).collect(),
            environment: items("env")
                .filter_map(|entry| Some((scalar(&entry["name"])?, verbatim(&entry["value"])?)))
                .collect(),
            request: request.to_string(),
            install_hint: scalar(&exec["installHint"]),
        }))
    }
}

fn in_cluster() -> Result<Access, AccessError> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let (Some(host), Some(port)) =
        (variable("KUBERNETES_SERVICE_HOST"), variable("KUBERNETES_SERVICE_PORT"))
    else {
        return Err(AccessError::NothingConfigured);
    };
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let account = Path::new(SERVICE_ACCOUNT);
    let no_account = |cause| AccessError::NoServiceAccount(Box::new(cause), host.clone());
    let authorization = Some(read_token(&account.join("token")).map_err(no_account)?);
    Ok(Access {
        server: server_url(&format!("{host}:{port}"), true)?.0,
        in_cluster: true,
        authority: Some(read_pem(&account.join("ca.crt"))?),
        credential: Credential { authorization, ..Credential::default() },
        ..Access::default()
    })
}

fn read_named(path: &Path) -> Result<String, AccessError> {
    document::read_text(path, MIB).map_err(|cause| AccessError::from(cause).within(path.display()))
}

pub(super) fn read_pem(path: &Path) -> Result<Pem, AccessError> {
    Ok(Pem { origin: path.display().to_string(), bytes: read_named(path)?.into_bytes() })
}

fn read_token(path: &Path) -> Result<String, AccessError> {
    bearer(read_named(path)?.trim()).map_err(|cause| cause.within(path.display()))
}

pub(super) fn bearer(token: &str) -> Result<String, AccessError> {
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ') {
        return Err(AccessError::BadToken);
    }
    Ok(format!("Bearer {token}"))
}

pub(super) fn basic(user: &[u8], password: &[u8]) -> String {
    format!("Basic {}", BASE64.encode([user, b":", password].concat()))
}

/// Returns the URL without its login, which must not reach a log, and that login as the value of an
/// `Authorization` header. As in client-go, an address without a scheme is HTTPS only if TLS is
/// configured.
fn server_url(text: &str, has_tls: bool) -> Result<(String, Option<String>), AccessError> {
    let usable = Url::parse(text).filter(|url| !url.host.is_empty()).and_then(|url| {
        let scheme = url.scheme.as_deref().unwrap_or(if has_tls { "https" } else { "http" });
        let server = format!("{scheme}://{}{}", url.address, url.path.trim_end_matches('/'));
        let login = url.login.map(|(user, password)| basic(&user, &password));
        (matches!(scheme, "http" | "https") && server.parse::<Uri>().is_ok())
            .then_some((server, login))
    });
    // In a malformed URL, anything before an `@` may be a password.
    usable.ok_or_else(|| AccessError::BadServer(text.rsplit('@').next().unwrap_or_default().into()))
}
