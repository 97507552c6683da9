//! Splits the URL of a server or a proxy where Go's `net/url` splits it.

use percent_encoding::percent_decode_str;

/// It does not implement `Debug`, because it may hold a password.
pub struct Url<'a> {
    /// In lower case. `None` if the text has no `://` after a scheme.
    pub scheme: Option<String>,
    /// The user name and the password, without their escapes.
    pub login: Option<(Vec<u8>, Vec<u8>)>,
    /// The host as it was written, with its brackets and its port.
    pub address: &'a str,
    /// The host without brackets. It may be empty.
    pub host: &'a str,
    pub port: Option<u16>,
    /// Without the query and the fragment, which client-go drops too.
    pub path: &'a str,
}

impl Url<'_> {
    pub fn parse(text: &str) -> Option<Url<'_>> {
        let text = text.split(['?', '#']).next()?;
        let is_scheme = |word: &str| word.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let (scheme, rest) = match text.split_once("://") {
            Some((scheme, rest)) if is_scheme(scheme) => (Some(scheme.to_ascii_lowercase()), rest),
            _ => (None, text),
        };
        // The path is cut off first, because an `@` in it does not end a login.
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (login, address) = match authority.rsplit_once('@') {
            Some((login, address)) => (Some(login.split_once(':').unwrap_or((login, ""))), address),
            None => (None, authority),
        };
        let address = address.strip_suffix(':').unwrap_or(address);
        let (host, port) = match address.strip_prefix('[') {
            Some(rest) => rest.split_once(']')?,
            None => address.split_at(address.find(':').unwrap_or(address.len())),
        };
        let port = match port {
            "" => None,
            _ => Some(port.strip_prefix(':').filter(|it| !it.starts_with('+'))?.parse().ok()?),
        };
        let unescape = |text| percent_decode_str(text).collect();
        let login = login.map(|(user, password)| (unescape(user), unescape(password)));
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._:%".contains(&byte);
        host.bytes().all(is_plain).then_some(Url { scheme, login, address, host, port, path })
    }
}
