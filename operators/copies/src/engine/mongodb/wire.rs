//! Enough of MongoDB's protocol for a few commands. Its shell takes a second to start, and its driver is
//! larger than this operator.

use base64::{Engine, prelude::BASE64_STANDARD};
use bson::{Binary, Document, doc, spec::BinarySubtype};
use ring::{digest, hmac, pbkdf2};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use windvane::{Error, Result};

use crate::engine::Stream;

const OP_MSG: u32 = 2013;
/// Its length, its number, the number that it answers, its code, its flags, and the kind of its one section.
const HEADER: usize = 21;

pub struct Session(Box<dyn Stream>);

impl Session {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self(stream)
    }

    pub async fn run(&mut self, database: &str, mut command: Document) -> Result<Document> {
        command.insert("$db", database);
        let body = command.to_vec()?;
        let header = [u32::try_from(HEADER + body.len())?, 1, 0, OP_MSG, 0].map(u32::to_le_bytes);
        self.0.write_all(&[header.as_flattened(), &[0], &body].concat()).await?;
        self.0.flush().await?;

        let mut message = vec![0; (self.0.read_u32_le().await? as usize).max(HEADER) - 4];
        self.0.read_exact(&mut message).await?;
        let answer = Document::from_reader(&message[HEADER - 4..])?;
        match answer.get("errmsg").or(answer.get("writeErrors")) {
            Some(message) => Err(Error::failed(message)),
            None => Ok(answer),
        }
    }

    /// SCRAM-SHA-256. The server is our own child, so its proof is not checked.
    pub async fn log_in(&mut self, database: &str, name: &str, password: &str) -> Result<()> {
        let payload = |text: String| Binary { subtype: BinarySubtype::Generic, bytes: text.into() };
        let first = format!("n={name},r={}", crate::engine::random());
        let start = doc! {
            "saslStart": 1, "mechanism": "SCRAM-SHA-256", "payload": payload(format!("n,,{first}")),
            "options": {"skipEmptyExchange": true},
        };
        let answer = self.run(database, start).await?;
        let challenge = str::from_utf8(answer.get_binary_generic("payload")?)?;
        let field =
            |name: &str| challenge.split(',').find_map(|field| field.strip_prefix(name)).unwrap_or_default();

        let (mut salted, salt) = ([0; digest::SHA256_OUTPUT_LEN], BASE64_STANDARD.decode(field("s="))?);
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA256,
            field("i=").parse()?,
            &salt,
            password.as_bytes(),
            &mut salted,
        );
        let sign =
            |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes());
        let (key, last) = (sign(&salted, "Client Key"), format!("c=biws,r={}", field("r=")));
        let stored = digest::digest(&digest::SHA256, key.as_ref());
        let signature = sign(stored.as_ref(), &format!("{first},{challenge},{last}"));
        let proof = Vec::from_iter(key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b));
        let finish = doc! {
            "saslContinue": 1, "conversationId": answer.get_i32("conversationId")?,
            "payload": payload(format!("{last},p={}", BASE64_STANDARD.encode(proof))),
        };
        self.run(database, finish).await.map(drop)
    }
}
