//! `courtesy report`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytes;
use flate2::bufread::MultiGzDecoder;

use super::say;
use crate::app::Error;
use crate::rules::host_pattern;
use crate::telemetry::audit::ReportBuilder;

/// The most bytes that are read as one line. It is several times the length of a line with the
/// longest URL and the most attempts.
const MAX_LINE: u64 = 1024 * 1024;

#[derive(clap::Args)]
pub struct Arguments {
    /// Report on this host alone
    #[arg(long)]
    host: Option<String>,

    /// Print one JSON object a host, each on a line
    #[arg(long)]
    json: bool,

    /// Audit logs, plain or gzipped, in any order; - is standard input
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<(), Error> {
    let parse = |name: &str| {
        let wrong = || {
            Error::Usage(format!(
                "--host: {name:?} is not a host; write it like shop.example"
            ))
        };
        host_pattern::host(name).ok_or_else(wrong)
    };
    let mut builder = ReportBuilder::new(arguments.host.as_deref().map(parse).transpose()?);
    for path in &arguments.logs {
        read(path, &mut builder).map_err(|error| {
            Error::Usage(format!(
                "can't read {}: {error}; name a file that server.audit_log wrote",
                path.display()
            ))
        })?;
    }
    let mut output = BufWriter::new(io::stdout().lock());
    let mut is_empty = true;
    for report in builder.reports() {
        is_empty = false;
        if arguments.json {
            writeln!(
                output,
                "{}",
                serde_json::to_string(&report).map_err(io::Error::from)?
            )?;
        } else {
            write!(output, "{report}")?;
        }
    }
    if is_empty {
        say(&format!(
            "the logs hold no request for {}",
            arguments.host.as_deref().unwrap_or("any host")
        ));
    }
    Ok(output.flush()?)
}

fn read(path: &Path, builder: &mut ReportBuilder) -> io::Result<()> {
    let mut input = open(path)?;
    let mut line = Vec::new();
    let mut number = 0u64;
    let mut skipped = 0u64;
    let mut first_skipped = None;
    while input.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
        number += 1;
        let json = line
            .strip_prefix("\u{FEFF}".as_bytes())
            .unwrap_or(&line)
            .trim_ascii();
        if !json.is_empty()
            && let Err(why) = builder.read(json)
        {
            skipped += 1;
            first_skipped.get_or_insert((number, why));
        }
        line.clear();
    }
    if let Some((number, why)) = first_skipped {
        say(&format!(
            "{}: skipped {skipped} lines; line {number} is {why}",
            path.display()
        ));
    }
    Ok(())
}

/// Opens a log, or standard input for `-`. It decompresses gzip, and decodes UTF-16 that has a byte
/// order mark.
fn open(path: &Path) -> io::Result<impl BufRead> {
    let file: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let mut input = BufReader::with_capacity(64 * 1024, file);
    let is_gzipped = input.fill_buf()?.starts_with(b"\x1f\x8b");
    let bytes: Box<dyn Read> = if is_gzipped {
        Box::new(MultiGzDecoder::new(input))
    } else {
        Box::new(input)
    };
    Ok(BufReader::new(DecodeReaderBytes::new(bytes)))
}
