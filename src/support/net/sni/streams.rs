//! Adapters that sit beneath rustls, and convert the server name between its real and escaped forms.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

use super::{big_endian, escape, in_records, unescape};
use crate::support::net::adapter::Adapter;

/// The size of a TLS record's header, which ends in the length of the rest.
const HEADER_SIZE: usize = 5;
/// The content type of the record that a client may send between its first and second hello.
const CHANGE_CIPHER_SPEC: u8 = 20;

/// For a client: puts the real name in each `ClientHello` that rustls writes. The buffer takes such
/// a record whole, so no write starts in the middle of one.
pub struct UnescapeWrites;

impl<S: AsyncRead + AsyncWrite + Unpin> Adapter<BufWriter<S>> for UnescapeWrites {
    fn poll_write(
        &mut self,
        stream: &mut BufWriter<S>,
        context: &mut Context<'_>,
        records: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut record = (records.first()).map_or_else(Vec::new, |record| record.to_vec());
        if let Some(name) = in_records(&mut record) {
            unescape(name);
        }
        Pin::new(stream).poll_write(context, &record)
    }
}

/// For a server: escapes the name in each `ClientHello` before rustls reads it, if that is needed.
/// Once no further hello needs it, reads go straight through.
#[derive(Default)]
pub struct EscapeReads {
    /// The name as the client sent it, if it has been escaped.
    pub real_name: Option<Vec<u8>>,
    /// What has been read from the client and not yet passed on.
    held: Vec<u8>,
    /// How many of those bytes may be passed on.
    released: usize,
    is_done: bool,
}

impl EscapeReads {
    /// Releases the first record that is held, if it is whole.
    fn release_record(&mut self) -> Option<()> {
        let size = HEADER_SIZE + big_endian(self.held.get(3..HEADER_SIZE)?);
        let record = self.held.get_mut(..size)?;
        let mut may_retry = self.real_name.is_some() && record[0] == CHANGE_CIPHER_SPEC;
        if let Some(name) = in_records(record) {
            let real_name = name.to_vec();
            if escape(name) {
                self.real_name = Some(real_name);
                may_retry = true;
            }
        }
        self.released = size;
        if !may_retry {
            self.release_all();
        }
        Some(())
    }

    fn release_all(&mut self) {
        self.released = self.held.len();
        self.is_done = true;
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Adapter<S> for EscapeReads {
    fn poll_read(
        &mut self,
        stream: &mut S,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.released == 0 && !self.is_done && self.release_record().is_none() {
            let mut chunk = [0; 4096];
            let mut chunk = ReadBuf::new(&mut chunk);
            ready!(Pin::new(&mut *stream).poll_read(context, &mut chunk))?;
            match chunk.filled() {
                [] => self.release_all(),
                bytes => self.held.extend_from_slice(bytes),
            }
        }
        if self.released == 0 {
            return Pin::new(stream).poll_read(context, buffer);
        }
        let size = self.released.min(buffer.remaining());
        buffer.put_slice(&self.held[..size]);
        // A new vector, so that an idle connection keeps no buffer.
        self.held = self.held[size..].to_vec();
        self.released -= size;
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::support::net::adapter::Adapted;

    const HELLO: &[u8] = include_bytes!("../../../../fuzz/seeds/client_hello/openssl");

    #[tokio::test]
    async fn both_hellos_are_escaped_however_they_arrive_and_nothing_after_them() {
        let mut escaped = HELLO.to_vec();
        assert!(in_records(&mut escaped).is_some_and(escape));
        let change_cipher_spec = b"\x14\x03\x03\0\x01\x01";
        let data = b"\x17\x03\x03\0\x01x";
        let records = |hello: &[u8]| [hello, change_cipher_spec, hello, data, HELLO].concat();
        for piece_size in [1, 100, 10_000] {
            let (mut client, server) = tokio::io::duplex(piece_size);
            let sent = records(HELLO);
            tokio::spawn(async move { client.write_all(&sent).await });
            let mut server = Adapted(server, EscapeReads::default());
            let mut read = Vec::new();
            server.read_to_end(&mut read).await.unwrap();
            assert_eq!(read, records(&escaped));
            assert_eq!(server.1.real_name.unwrap(), b"blog-.example.test");
        }
    }
}
