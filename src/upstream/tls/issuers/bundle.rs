//! The forms in which a CA publishes its certificates: DER, certs-only PKCS #7, or PEM of either.

use rustls::pki_types::CertificateDer;
use yasna::{ASN1Result, BERReader, BERReaderSeq, Tag};

/// Returns the certificates in `bytes`. Whatever else is there is passed over.
pub fn parse_bundle(bytes: &[u8]) -> Vec<CertificateDer<'static>> {
    let mut found = parse_binary(bytes);
    if found.is_empty() {
        let blocks = pem::parse_many(bytes).unwrap_or_default();
        found.extend(
            blocks
                .iter()
                .flat_map(|block| parse_binary(block.contents())),
        );
    }
    found
}

fn parse_binary(bytes: &[u8]) -> Vec<CertificateDer<'static>> {
    let candidates = yasna::parse_ber(bytes, read_pkcs7).unwrap_or_else(|_| vec![bytes.to_vec()]);
    let certificate = |mut der: Vec<u8>| {
        let excess = x509_parser::parse_x509_certificate(&der).ok()?.0.len();
        der.truncate(der.len() - excess);
        Some(der.into())
    };
    candidates.into_iter().filter_map(certificate).collect()
}

/// Reads a `ContentInfo` that holds a `SignedData` (RFC 5652, sections 3 and 5.1).
fn read_pkcs7(reader: BERReader<'_, '_>) -> ASN1Result<Vec<Vec<u8>>> {
    reader.read_sequence(|content_info| {
        content_info.next().read_oid()?;
        let content = content_info.next();
        content.read_tagged(Tag::context(0), |content| {
            content.read_sequence(read_signed_data)
        })
    })
}

fn read_signed_data(fields: &mut BERReaderSeq<'_, '_>) -> ASN1Result<Vec<Vec<u8>>> {
    // The version, the digest algorithms and the signed content.
    for _ in 0..3 {
        fields.next().read_der()?;
    }
    let certificates = fields
        .next()
        .read_tagged_implicit(Tag::context(0), |list| list.collect_sequence_of(read_any))?;
    // Any revocation lists, and the signers.
    for _ in 0..2 {
        fields.read_optional(read_any)?;
    }
    Ok(certificates)
}

/// Reads a value of any type, and returns its encoding.
fn read_any(reader: BERReader<'_, '_>) -> ASN1Result<Vec<u8>> {
    reader.read_der()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DER: &[u8] = include_bytes!("../../../../fuzz/seeds/issuer_bundle/der");
    const PKCS7: &[u8] = include_bytes!("../../../../fuzz/seeds/issuer_bundle/pkcs7");
    /// With lengths left open, as a streaming encoder writes them.
    const PKCS7_BER: &[u8] = include_bytes!("../../../../fuzz/seeds/issuer_bundle/pkcs7_ber");

    #[test]
    fn every_form_gives_the_same_certificate() {
        let pem = |label, bytes| pem::encode(&pem::Pem::new(label, bytes));
        for form in [
            DER,
            &[DER, b"\r\n"].concat(),
            PKCS7,
            PKCS7_BER,
            pem("PKCS7", PKCS7).as_bytes(),
            format!("\u{feff}Subject: a CA\r\n{}", pem("CERTIFICATE", DER)).as_bytes(),
        ] {
            assert_eq!(parse_bundle(form), [DER.into()], "{}", form.escape_ascii());
        }
    }

    #[test]
    fn a_part_of_a_file_gives_nothing() {
        for whole in [DER, PKCS7, PKCS7_BER] {
            for length in 0..whole.len() {
                assert_eq!(parse_bundle(&whole[..length]), [], "{length}");
            }
        }
    }
}
