//! Writes a pod's certificate: an X.509 SVID.
//!
//! rcgen would rebuild the issuer's name and lose repeated parts, as in `DC=corp, DC=example`,
//! which company authorities have. Here the name is copied as the bytes that it is.

use std::time::{Duration, UNIX_EPOCH};

use rustls::{SignatureScheme, pki_types::alg_id};
use x509_parser::{
    certification_request::X509CertificationRequest, prelude::FromDer, time::ASN1Time,
};
use yasna::{
    DERWriter, DERWriterSeq, Tag,
    models::{GeneralizedTime, ObjectIdentifier, UTCTime},
};

use super::issuer::Issuer;
use crate::{crypto::provider, signer::Chain};

/// How far behind the signer's clock a peer's may be, in seconds.
const BACKDATE: i64 = 300;
const SERVER_AUTH: [u64; 9] = [1, 3, 6, 1, 5, 5, 7, 3, 1];
const CLIENT_AUTH: [u64; 9] = [1, 3, 6, 1, 5, 5, 7, 3, 2];

/// What a certificate says of its holder.
pub(crate) struct Claims {
    pub(crate) uri: String,
    pub(crate) names: Vec<String>,
}

/// The SubjectPublicKeyInfo of a request whose sender holds the private key.
pub(crate) fn requested_key(csr: &[u8]) -> Result<&[u8], String> {
    let (_, request) = X509CertificationRequest::from_der(csr)
        .map_err(|_| "the request is not a PKCS#10 request in DER")?;
    request.verify_signature().map_err(|error| format!("the request's signature: {error}"))?;
    Ok(request.certification_request_info.subject_pki.raw)
}

pub(crate) fn issue(
    issuer: &Issuer,
    public_key: &[u8],
    claims: &Claims,
    lifetime: Duration,
) -> Result<Chain, String> {
    let now = ASN1Time::now().timestamp();
    let end = now.saturating_add_unsigned(lifetime.as_secs()).min(issuer.expires);
    if end <= now {
        return Err(format!("the issuer {:?} has expired", issuer.subject));
    }
    let time = |seconds| ASN1Time::from_timestamp(seconds).map_err(|error| error.to_string());
    let validity = [time(now - BACKDATE)?, time(end)?];
    let (signer, algorithm) = [
        (SignatureScheme::ECDSA_NISTP256_SHA256, alg_id::ECDSA_SHA256),
        (SignatureScheme::ECDSA_NISTP384_SHA384, alg_id::ECDSA_SHA384),
        (SignatureScheme::ED25519, alg_id::ED25519),
        (SignatureScheme::RSA_PKCS1_SHA256, alg_id::RSA_PKCS1_SHA256),
    ]
    .into_iter()
    .find_map(|(scheme, id)| Some((issuer.key.choose_scheme(&[scheme])?, id)))
    .ok_or("the issuer's key cannot sign certificates")?;
    let algorithm = |w: DERWriter<'_>| w.write_sequence(|w| w.next().write_der(&algorithm));
    let mut serial = [0; 16];
    provider().secure_random.fill(&mut serial).map_err(|_| "no random numbers")?;

    let body = yasna::construct_der(|w| {
        w.write_sequence(|w| {
            w.next().write_tagged(Tag::context(0), |w| w.write_u8(2));
            w.next().write_bigint_bytes(&serial, true);
            algorithm(w.next());
            w.next().write_der(&issuer.name);
            w.next().write_sequence(|w| validity.iter().for_each(|at| write_time(w.next(), at)));
            // The subject is empty: the alternative names say who it is.
            w.next().write_sequence(|_| {});
            w.next().write_der(public_key);
            w.next().write_tagged(Tag::context(3), |w| {
                w.write_sequence(|w| write_extensions(w, issuer, claims));
            });
        });
    });
    let signature = signer.sign(&body).map_err(|error| error.to_string())?;
    let certificate = yasna::construct_der(|w| {
        w.write_sequence(|w| {
            w.next().write_der(&body);
            algorithm(w.next());
            w.next().write_bitvec_bytes(&signature, signature.len() * 8);
        });
    });
    Ok(Chain {
        certificates: [certificate.into()]
            .into_iter()
            .chain(issuer.intermediates.clone())
            .collect(),
        expires: UNIX_EPOCH + Duration::from_secs(end.unsigned_abs()),
    })
}

/// RFC 5280, 4.1.2.5.
fn write_time(w: DERWriter<'_>, time: &ASN1Time) {
    match time.to_datetime() {
        time if time.year() < 2050 => w.write_utctime(&UTCTime::from_datetime(time)),
        time => w.write_generalized_time(&GeneralizedTime::from_datetime(time)),
    }
}

fn write_extensions(w: &mut DERWriterSeq<'_>, issuer: &Issuer, claims: &Claims) {
    let oid = ObjectIdentifier::from_slice;
    let mut extension = |arc: u64, critical: bool, value: &dyn Fn(DERWriter<'_>)| {
        w.next().write_sequence(|w| {
            w.next().write_oid(&oid(&[2, 5, 29, arc]));
            if critical {
                w.next().write_bool(true);
            }
            w.next().write_bytes(&yasna::construct_der(value));
        });
    };
    let tagged = |w: &mut DERWriterSeq<'_>, tag: u64, bytes: &[u8]| {
        w.next().write_tagged_implicit(Tag::context(tag), |w| w.write_bytes(bytes));
    };
    // keyUsage: digitalSignature.
    extension(15, true, &|w| w.write_bitvec_bytes(&[0x80], 1));
    // subjectAltName: one URI, and DNS names.
    extension(17, true, &|w| {
        w.write_sequence(|w| {
            tagged(w, 6, claims.uri.as_bytes());
            claims.names.iter().for_each(|name| tagged(w, 2, name.as_bytes()));
        });
    });
    // basicConstraints: no authority.
    extension(19, true, &|w| w.write_sequence(|_| {}));
    // authorityKeyIdentifier.
    if let Some(id) = &issuer.key_id {
        extension(35, false, &|w| w.write_sequence(|w| tagged(w, 0, id)));
    }
    // extKeyUsage.
    extension(37, false, &|w| {
        w.write_sequence(|w| {
            w.next().write_oid(&oid(&SERVER_AUTH));
            w.next().write_oid(&oid(&CLIENT_AUTH));
        });
    });
}
