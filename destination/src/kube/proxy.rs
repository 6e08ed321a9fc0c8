//! Reaches the API server through an HTTP or SOCKS proxy, chosen by kubectl's rules.
//!
//! kube has proxy support of its own, with other rules. It lets `NO_PROXY` override the kubeconfig, proxies loopback
//! addresses, takes `example.com` not to cover its subdomains, and fails on a trailing comma.

use http::Uri;
use hyper_util::{
    client::{
        legacy::{
            Client,
            connect::{
                Connection, HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioExecutor,
};
use kube::{Config, client::ConfigExt};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};

use crate::error_chain::describe;

/// Never proxied on the word of the environment.
const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";
const SOCKS_PORT: u16 = 1080;

/// The proxy for `server`. `url` is the kubeconfig's `proxy-url`, or else `HTTPS_PROXY`, and only then is there a
/// `no_proxy`.
pub(super) fn choose(
    server: &Uri,
    url: &Uri,
    no_proxy: Option<&str>,
) -> Result<Option<Intercept>, String> {
    if no_proxy.is_some_and(|list| is_exempt(server, list)) {
        return Ok(None);
    }
    let proxy = Matcher::builder().all(url.to_string()).build().intercept(server);
    let is_known = |proxy: &Intercept| {
        matches!(proxy.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h"))
    };
    proxy.filter(is_known).map(Some).ok_or_else(|| {
        let scheme = url.scheme_str().unwrap_or_default();
        format!("the proxy's scheme is {scheme:?}, and must be http, https or socks5")
    })
}

/// Whether `HTTPS_PROXY` does not apply to a server.
fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    // The matcher has curl's syntax, which lacks these forms.
    let own_port = format!(":{}", server.port_u16().unwrap_or(443));
    let entries = no_proxy.split(',').map(str::trim).map(|entry| match entry {
        "*" => "*,0.0.0.0/0,::/0",
        _ => entry.trim_start_matches("*.").trim_end_matches(&own_port),
    });
    let exempt = entries.chain([LOOPBACK]).collect::<Vec<_>>().join(",");
    Matcher::builder().https("http://any").no(exempt).build().intercept(server).is_none()
}

/// A client that sends everything through `proxy`.
pub(super) fn client(config: &Config, proxy: &Intercept) -> kube::Result<kube::Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    let at = proxy.uri().clone();
    if at.scheme_str().is_some_and(|scheme| scheme.starts_with("socks")) {
        let with_port = format!(
            "socks5://{}:{}",
            at.host().unwrap_or_default(),
            at.port_u16().unwrap_or(SOCKS_PORT)
        );
        let socks = SocksV5::new(with_port.parse().unwrap_or(at), tcp);
        return match proxy.raw_auth() {
            Some((user, password)) => {
                through(config, proxy, socks.with_auth(user.into(), password.into()))
            }
            None => through(config, proxy, socks),
        };
    }
    // As with kubectl, an https proxy's certificate must be from an authority that the kubeconfig trusts.
    let mut for_proxy = config.clone();
    for_proxy.tls_server_name = None;
    let tunnel = Tunnel::new(at, for_proxy.rustls_https_connector_with_connector(tcp)?);
    match proxy.basic_auth() {
        Some(credentials) => through(config, proxy, tunnel.with_auth(credentials.clone())),
        None => through(config, proxy, tunnel),
    }
}

fn through<C>(config: &Config, proxy: &Intercept, connector: C) -> kube::Result<kube::Client>
where
    C: Service<Uri, Future: Send, Error: std::error::Error> + Clone + Send + Sync + 'static,
    C::Response: Connection + hyper::rt::Read + hyper::rt::Write + Send + Unpin,
{
    // This address has no password in it.
    let at = proxy.uri().to_string();
    let named = connector.map_err(move |error| {
        BoxError::from(format!("through the proxy {at}: {}", describe(&error)))
    });
    let http = Client::builder(TokioExecutor::new())
        .build(config.rustls_https_connector_with_connector(named)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(kube::Client::new(service, &config.default_namespace))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_kubectl_reads_it() {
        let (aks, bare) = ("https://c-1.hcp.westeurope.azmk8s.io:443", "https://10.224.0.4:6443");
        for (server, no_proxy, is_proxied) in [
            (aks, Some(""), true),
            (aks, Some("localhost, corp.example,,<local>,"), true),
            (aks, Some("k8s.io"), true),
            (aks, Some("azmk8s.io:8443"), true),
            (aks, Some("azmk8s.io"), false),
            (aks, Some("a.example, .AZMK8S.io,"), false),
            (aks, Some("*.azmk8s.io"), false),
            (aks, Some("azmk8s.io:443"), false),
            (bare, Some("10.0.0.0/16"), true),
            (bare, Some("10.0.0.0/8"), false),
            (bare, Some("10.224.0.4:6443"), false),
            (bare, Some("*"), false),
            ("https://[fd00::4]:6443", Some("fd00::/8"), false),
            ("https://127.0.0.1:39000", Some(""), false),
            ("http://kube.example:8001", Some(""), false),
            ("https://127.0.0.1:39000", None, true),
        ] {
            let url = "proxy.example:3128".parse().unwrap();
            let chosen = choose(&server.parse().unwrap(), &url, no_proxy).unwrap();
            assert_eq!(chosen.is_some(), is_proxied, "{server} {no_proxy:?}");
        }
        let error = choose(&aks.parse().unwrap(), &"ftp://me:secret@proxy".parse().unwrap(), None)
            .unwrap_err();
        assert!(error.contains("\"ftp\"") && !error.contains("secret"), "{error}");
    }
}
