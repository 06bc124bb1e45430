//! An operator's image: its program, and the little that a program expects of a system.

use base64::prelude::{BASE64_STANDARD, Engine};
use elf::{ElfBytes, abi, endian::AnyEndian};
use windvane_lab::image::{Image, ImageBuilder};

use crate::{Error, Platform, Result};

/// By number, or the kubelet could not tell that it is not root.
const USER: u32 = 65532;

/// An image that runs `program`, as `/usr/local/bin/<name>`, as a user that is not root.
pub fn operator_image(name: &str, program: Vec<u8>, platform: Platform) -> Result<Image> {
    let elf = ElfBytes::<AnyEndian>::minimal_parse(&program)
        .map_err(|_| Error::Unfit(format!("{name} is not a Linux program")))?;
    if elf.segments().is_some_and(|segments| segments.iter().any(|segment| segment.p_type == abi::PT_INTERP))
    {
        return Err(Error::Unfit(format!(
            "{name} is not static, and would not start in its image: see whether the environment sets CARGO_ENCODED_RUSTFLAGS"
        )));
    }
    let path = format!("/usr/local/bin/{name}");
    let mut image = ImageBuilder::default();
    image.architecture = Some(platform.architecture().to_owned());
    image.user = format!("{USER}:{USER}");
    image.add_file(&path, program, true);
    image.add_file("/etc/passwd", format!("nonroot:x:{USER}:{USER}::/tmp:/sbin/nologin\n"), false);
    image.add_file("/etc/group", format!("nonroot:x:{USER}:\n"), false);
    image.add_file("/etc/ssl/certs/ca-certificates.crt", public_roots(), false);
    image.add_folder("/tmp", 0o1777, 0);
    image.entrypoint = vec![path];
    Ok(image.build(true)?)
}

/// Mozilla's roots from a crate. This machine's would differ from the next one's.
fn public_roots() -> String {
    let pem = |certificate: &rustls::pki_types::CertificateDer| {
        let lines: Vec<String> = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
    };
    webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().map(pem).collect()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_needs_libraries_is_refused() {
        let error = operator_image("sh", std::fs::read("/bin/sh").unwrap(), Platform::Amd64).unwrap_err();
        assert!(error.to_string().contains("not static"), "{error}");
    }
}
