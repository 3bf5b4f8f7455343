//! HTTP/1.1 read straight off the wire, so that no library tidies what was really sent.

use std::io::{self, BufRead, Read};

#[derive(Debug, Clone, Default)]
pub struct Message {
    pub start_line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    pub trailers: Vec<(String, String)>,
}

impl Message {
    pub fn read_head(stream: &mut impl BufRead) -> io::Result<Self> {
        Ok(Self {
            start_line: line(stream)?,
            headers: fields(stream)?,
            ..Self::default()
        })
    }

    /// Fails if the body ends early. With `until_close`, which is for responses, a body that has no
    /// stated length runs until the connection closes.
    pub fn read_body(&mut self, stream: &mut impl BufRead, until_close: bool) -> io::Result<()> {
        if self.header("transfer-encoding") == Some("chunked") {
            loop {
                let length = u64::from_str_radix(&line(stream)?, 16).map_err(io::Error::other)?;
                if length == 0 {
                    self.trailers = fields(stream)?;
                    return Ok(());
                }
                self.read_exactly(stream, length)?;
                line(stream)?;
            }
        }
        match self.header("content-length") {
            Some(length) => self.read_exactly(stream, length.parse().unwrap()),
            None if until_close => stream.read_to_end(&mut self.body).map(drop),
            None => Ok(()),
        }
    }

    fn read_exactly(&mut self, stream: &mut impl BufRead, length: u64) -> io::Result<()> {
        if stream.take(length).read_to_end(&mut self.body)? as u64 != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }

    /// The word at `index` in the start line.
    pub fn word(&self, index: usize) -> &str {
        self.start_line.split(' ').nth(index).unwrap_or_default()
    }

    /// The header's value. Fails the test if the header is repeated.
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut values = self
            .headers
            .iter()
            .filter(|(found, _)| found.eq_ignore_ascii_case(name));
        let value = values.next().map(|(_, value)| value.as_str());
        assert!(
            values.next().is_none(),
            "{name} is repeated in {:?}",
            self.headers
        );
        value
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}

fn line(stream: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    stream.read_until(b'\n', &mut line)?;
    let line = line
        .strip_suffix(b"\r\n")
        .ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(String::from_utf8_lossy(line).into_owned())
}

fn fields(stream: &mut impl BufRead) -> io::Result<Vec<(String, String)>> {
    let mut fields = Vec::new();
    while let Some((name, value)) = line(stream)?.split_once(':') {
        fields.push((name.to_owned(), value.trim().to_owned()));
    }
    Ok(fields)
}
