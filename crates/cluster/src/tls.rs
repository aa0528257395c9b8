//! TLS 1.3 in which both ends must sign with the one key that the secret gives (raw public keys, RFC 7250).

use std::sync::Arc;

use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use tokio_rustls::rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls13_signature_with_raw_key};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use tokio_rustls::rustls::server::AlwaysResolvesServerRawPublicKeys;
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::Secret;

/// What comes before an Ed25519 seed in PKCS #8 (RFC 8410).
const PKCS8_HEAD: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

pub fn ends(secret: &Secret) -> (TlsConnector, TlsAcceptor) {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let key = aws_lc_rs::sign::any_eddsa_type(&[&PKCS8_HEAD[..], &secret.signing_seed()].concat().into());
    let key = key.expect("any seed makes a key");
    let public = key.public_key().expect("Ed25519 has one").into_owned();
    let identity = Arc::new(CertifiedKey::new(vec![public.to_vec().into()], key));
    let same_key = Arc::new(SameKey { public, algorithms: provider.signature_verification_algorithms });

    let client = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[&TLS13]);
    let client =
        client.expect("the provider has TLS 1.3").dangerous().with_custom_certificate_verifier(same_key.clone());
    let mut client =
        client.with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(identity.clone())));
    client.resumption = Resumption::disabled();

    let server = ServerConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13]);
    let server = server.expect("the provider has TLS 1.3").with_client_cert_verifier(same_key);
    let mut server = server.with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(identity)));
    server.send_tls13_tickets = 0;
    (Arc::new(client).into(), Arc::new(server).into())
}

#[derive(Debug)]
struct SameKey {
    public: SubjectPublicKeyInfoDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl SameKey {
    fn check(&self, offered: &CertificateDer) -> Result<(), Error> {
        if offered[..] == self.public[..] { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

/// Both of rustls's verifiers have these.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &self.public, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        offered: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(offered).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        offered: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(offered).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}

#[cfg(test)]
mod tests {
    use tokio_rustls::rustls::NamedGroup;
    use tokio_rustls::rustls::sign::SigningKey;

    use super::*;

    /// Whether the client, and the server, went on.
    async fn meet(client: TlsConnector, server: TlsAcceptor) -> (bool, bool) {
        let (near, far) = tokio::io::duplex(1 << 16);
        let (client, server) = tokio::join!(client.connect("a".try_into().unwrap(), near), server.accept(far));
        (client.is_ok(), server.is_ok())
    }

    fn identity(secret: &Secret) -> Arc<CertifiedKey> {
        let resolver = ends(secret).0.config().client_auth_cert_resolver.clone();
        resolver.resolve(&[], &[SignatureScheme::ED25519]).unwrap()
    }

    #[tokio::test]
    async fn the_key_exchange_is_post_quantum() {
        let ((client, server), (near, far)) = (ends(&Secret::generate()), tokio::io::duplex(1 << 16));
        let (client, _server) = tokio::join!(client.connect("a".try_into().unwrap(), near), server.accept(far));
        let group = client.unwrap().get_ref().1.negotiated_key_exchange_group().unwrap();
        assert_eq!(group.name(), NamedGroup::X25519MLKEM768);
    }

    #[tokio::test]
    async fn each_end_needs_the_secret_and_the_public_key_is_not_enough() {
        let (ours, theirs) = (Secret::generate(), Secret::generate());
        let (client, server) = ends(&ours);
        assert_eq!(meet(client.clone(), server.clone()).await, (true, true));
        assert_eq!(meet(client.clone(), ends(&theirs).1).await, (false, false));

        let wrong_key: Arc<dyn SigningKey> = identity(&theirs).key.clone();
        for claim in [identity(&theirs), Arc::new(CertifiedKey::new(identity(&ours).cert.clone(), wrong_key))] {
            let (mut false_client, mut false_server) = ((**client.config()).clone(), (**server.config()).clone());
            false_client.client_auth_cert_resolver = Arc::new(AlwaysResolvesClientRawPublicKeys::new(claim.clone()));
            false_server.cert_resolver = Arc::new(AlwaysResolvesServerRawPublicKeys::new(claim));
            assert!(!meet(Arc::new(false_client).into(), server.clone()).await.1);
            assert!(!meet(client.clone(), Arc::new(false_server).into()).await.0);
        }
    }
}
