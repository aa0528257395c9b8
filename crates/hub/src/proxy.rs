//! The proxy that the environment names, chosen as Python's clients choose it.

use ureq::{Proxy, ProxyProtocol};

use crate::{Error, Result};

/// For `endpoint`, from the variables that `read` gives. One that cannot be used is an error, and no reason to go
/// without.
pub fn named(endpoint: &str, read: &dyn Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    let either_case =
        |name: &str| [name.into(), name.to_uppercase()].into_iter().find_map(|name| Some((read(&name)?, name)));
    let [own, other] =
        if endpoint.starts_with("http://") { ["http_proxy", "https_proxy"] } else { ["https_proxy", "http_proxy"] };
    let Some((address, name)) = [own, "all_proxy", other].into_iter().find_map(either_case) else { return Ok(None) };
    // Its value may hold a password.
    let unusable = |_| Error::Name(format!("{name} is not the address of an HTTP or SOCKS proxy"));
    let given = Proxy::new(&address).map_err(unusable)?;
    // A network that needs a proxy often resolves no outside name.
    let resolves_here = given.protocol() == ProxyProtocol::Socks4;
    let mut proxy =
        Proxy::builder(given.protocol()).host(given.host()).port(given.port()).resolve_target(resolves_here);
    proxy = given.username().into_iter().fold(proxy, |proxy, name| proxy.username(name));
    proxy = given.password().into_iter().fold(proxy, |proxy, password| proxy.password(password));
    for host in either_case("no_proxy").unwrap_or_default().0.split(',').map(str::trim).filter(|host| !host.is_empty())
    {
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    proxy.build().map(Some).map_err(unusable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schemes_own_proxy_comes_before_the_general_one() {
        let chosen = |variables: &[(&str, &str)]| {
            let read = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
            let proxy = named("https://hub.example.org", &read).map_err(|error| error.to_string())?;
            let proxy = proxy.filter(|proxy| !proxy.is_no_proxy(&"https://hub.example.org/a".parse().unwrap()));
            Ok::<_, String>(proxy.map(|proxy| proxy.port()))
        };
        let socks = ("ALL_PROXY", "socks5://u:p@a:1");
        assert_eq!(
            [chosen(&[]), chosen(&[socks]), chosen(&[socks, ("http_proxy", "b:2")])],
            [Ok(None), Ok(Some(1)), Ok(Some(1))]
        );
        assert_eq!(chosen(&[socks, ("HTTPS_PROXY", "http://b:2"), ("https_proxy", "c:3")]), Ok(Some(3)));
        assert_eq!(chosen(&[socks, ("NO_PROXY", "localhost, example.org")]), Ok(None));
        assert_eq!(
            chosen(&[("all_proxy", "ftp://u:secret@a")]),
            Err("all_proxy is not the address of an HTTP or SOCKS proxy".into())
        );
    }
}
