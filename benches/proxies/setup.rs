//! What one case sends, and how every contender is configured for it.

/// Of the Service, the backend and the proxy alike.
pub const PORT: u16 = 8000;

/// What is sent, and how a proxy is to treat it.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// Small HTTP/1.1 exchanges, relayed as bytes.
    Tcp,
    Http1,
    Http2,
    /// As TCP, with large replies.
    Bulk,
    /// As TCP, with a connection for each request.
    Connect,
    /// As TCP, to the on-prem host.
    External,
}

#[derive(Clone, Copy)]
pub struct Setup {
    pub mode: Mode,
    pub workers: usize,
    /// Whether rhumb is left to take the kernel path. Otherwise an annotation keeps the port in its proxy.
    pub in_kernel: bool,
    /// Whether the client has an exclusion, and so DNS capture and its routing rule.
    pub has_exclusion: bool,
    /// How many backends the Service has.
    pub endpoints: usize,
    /// Whether rhumb has an agent at each end.
    pub mtls: bool,
    /// How many rules the proxy routes by.
    pub rules: usize,
    /// Whether the server is the on-prem host, and a second node the way out to it.
    pub has_gateway: bool,
}

impl Setup {
    /// One worker, one endpoint, and nothing else.
    pub fn plain(mode: Mode) -> Self {
        Self {
            mode,
            workers: 1,
            in_kernel: false,
            has_exclusion: false,
            endpoints: 1,
            mtls: false,
            rules: 0,
            has_gateway: false,
        }
    }
}
