//! One pod's certificate and the roots, as rustls takes them.
//!
//! The control loop builds [`Credentials`] at each renewal, and [`super::store`] holds them for the
//! workers.

use std::{
    io,
    net::IpAddr,
    sync::{Arc, LazyLock},
    time::SystemTime,
};

use rhumb_destination_core::Trust;
use rhumb_policy::{Domain, Identity};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore,
    ServerConfig, ServerConnection, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{CryptoProvider, aws_lc_rs, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime},
    server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier},
    sign::{CertifiedKey, SingleCertAndKey},
    version::TLS13,
};
use x509_parser::extensions::GeneralName;

use super::tickets::Tickets;
use crate::net::session::ALPN;

/// Every parameter is named here, so that a new default of the library's cannot change one.
static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    use aws_lc_rs::{cipher_suite, kx_group};
    Arc::new(CryptoProvider {
        // The first is the fastest, and is the one that two agents agree on.
        cipher_suites: vec![
            cipher_suite::TLS13_AES_128_GCM_SHA256,
            cipher_suite::TLS13_AES_256_GCM_SHA384,
            cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        ],
        // The hybrid's share includes one of X25519, so a peer that knows only that needs no second hello.
        kx_groups: vec![kx_group::X25519MLKEM768, kx_group::X25519],
        ..aws_lc_rs::default_provider()
    })
});

/// Whom the mesh trusts.
#[derive(Clone, Debug, PartialEq)]
pub struct TrustBundle {
    /// The roots.
    pub trust: Trust,
    /// The trust domain of every SPIFFE ID.
    pub domain: Domain,
}

/// A pod's TLS configuration.
///
/// It is made anew for each certificate and each set of roots. Sessions are resumed only within one,
/// and so never across identities or past a root's removal.
pub struct Credentials {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
    domain: Domain,
    /// Who the certificate says that the pod is.
    pub identity: Identity,
    /// When the certificate ends.
    pub expires: SystemTime,
}

impl Credentials {
    /// Pairs a private key with its certificate chain, and checks that they belong together.
    pub fn certified_key(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
    ) -> Result<Arc<CertifiedKey>, rustls::Error> {
        CertifiedKey::from_der(chain, key, &PROVIDER).map(Arc::new)
    }

    /// Builds the TLS configuration for both directions.
    pub fn new(
        key: &Arc<CertifiedKey>,
        TrustBundle { trust, domain }: &TrustBundle,
    ) -> Result<Self, rustls::Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trust.roots.iter().cloned());
        let (roots, own) = (Arc::new(roots), Arc::new(SingleCertAndKey::from(key.clone())));
        let mut client = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(SpiffeVerifier(roots.clone())))
            .with_client_cert_resolver(own.clone());
        client.alpn_protocols = ALPN.map(Vec::from).into();
        client.resumption = Resumption::store(Arc::new(Tickets::default()));
        let clients = WebPkiClientVerifier::builder_with_provider(roots, PROVIDER.clone());
        let clients = clients.clear_root_hint_subjects().build();
        let mut server = ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(clients.map_err(|e| rustls::Error::General(e.to_string()))?)
            .with_cert_resolver(own);
        server.alpn_protocols = ALPN.map(Vec::from).into();
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.ticketer = aws_lc_rs::Ticketer::new()?;
        // Each handshake uses one up. So a client comes to hold as many as it makes handshakes at once.
        server.send_tls13_tickets = 1;
        let (identity, expires) = read(key.end_entity_cert()?, domain)?;
        Ok(Self {
            client: client.into(),
            server: server.into(),
            domain: domain.clone(),
            identity,
            expires,
        })
    }

    /// An address as the name sends no SNI, and keeps each peer's tickets apart.
    pub(crate) fn client(&self, to: IpAddr) -> io::Result<rustls::Connection> {
        Ok(ClientConnection::new(self.client.clone(), to.into()).map_err(io::Error::other)?.into())
    }

    pub(crate) fn server(&self) -> io::Result<rustls::Connection> {
        Ok(ServerConnection::new(self.server.clone()).map_err(io::Error::other)?.into())
    }

    /// Who the peer is, and when its certificate ends. A resumed session's is not verified again, so its end
    /// is checked here.
    pub(crate) fn identify(
        &self,
        finished: &rustls::Connection,
    ) -> io::Result<(Identity, SystemTime)> {
        let leaf = finished.peer_certificates().and_then(<[_]>::first);
        let leaf = leaf.ok_or(rustls::Error::NoCertificatesPresented);
        let current = leaf.and_then(|leaf| match read(leaf, &self.domain)? {
            (identity, expires) if SystemTime::now() <= expires => Ok((identity, expires)),
            _ => Err(CertificateError::Expired.into()),
        });
        current.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }
}

/// The identity in an X.509 SVID, which has exactly one URI, and when it ends.
fn read(
    leaf: &CertificateDer<'_>,
    domain: &Domain,
) -> Result<(Identity, SystemTime), rustls::Error> {
    let (_, leaf) =
        x509_parser::parse_x509_certificate(leaf).map_err(|_| CertificateError::BadEncoding)?;
    let names = leaf.subject_alternative_name().ok().flatten();
    let uris =
        names.iter().flat_map(|names| &names.value.general_names).filter_map(|name| match name {
            GeneralName::URI(uri) => Some(*uri),
            _ => None,
        });
    let identity = match uris.collect::<Vec<_>>()[..] {
        [uri] => Identity::from_uri(uri, domain).map_err(|_| CertificateError::NotValidForName)?,
        _ => return Err(CertificateError::NotValidForName.into()),
    };
    Ok((identity, leaf.validity().not_after.to_datetime().into()))
}

/// Verifies all but the name. That is a URI, which [`Credentials::identify`] reads before any of
/// the application's bytes are sent.
#[derive(Debug)]
struct SpiffeVerifier(Arc<RootCertStore>);

impl ServerCertVerifier for SpiffeVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let (leaf, algorithms) =
            (ParsedCertificate::try_from(leaf)?, PROVIDER.signature_verification_algorithms.all);
        verify_server_cert_signed_by_trust_anchor(&leaf, &self.0, intermediates, now, algorithms)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            leaf,
            signature,
            &PROVIDER.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
