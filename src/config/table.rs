//! Walks a TOML file so that every complaint names its line and its key.

use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::ConfigError;

/// A settings file's name and text.
#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct SettingsFile {
    pub path: PathBuf,
    pub text: String,
}

impl SettingsFile {
    pub fn parse(&self) -> Result<DeTable<'_>, ConfigError> {
        let parsed = DeTable::parse(&self.text).map_err(|error| {
            let problem = error.message().trim_end();
            ConfigError {
                place: self.place(error.span().map_or(0, |span| span.start)),
                problem: format!(
                    r#"this is not TOML: {problem}; write each setting once, as key = value, with text in "quotes""#
                ),
            }
        });
        parsed.map(Spanned::into_inner)
    }

    /// Relative paths start at the file's folder.
    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    fn place(&self, offset: usize) -> String {
        let breaks = self.text.bytes().take(offset).filter(|byte| *byte == b'\n');
        format!("{}:{}", self.path.display(), breaks.count() + 1)
    }
}

/// A table whose keys are being taken one by one. Any that is left over is unknown.
pub struct Table<'a> {
    source: &'a SettingsFile,
    /// The dotted name, with its final dot; empty at the top.
    prefix: String,
    offset: usize,
    entries: &'a DeTable<'a>,
    known: Vec<&'static str>,
}

impl<'a> Table<'a> {
    pub fn top(source: &'a SettingsFile, entries: &'a DeTable<'a>) -> Self {
        Self {
            source,
            prefix: String::new(),
            offset: 0,
            entries,
            known: Vec::new(),
        }
    }

    pub fn source(&self) -> &'a SettingsFile {
        self.source
    }

    /// Reads `key`, if the table has it.
    pub fn get<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&'a DeValue<'a>) -> Result<T, String>,
    ) -> Result<Option<T>, ConfigError> {
        let value = self.take(key)?.map(|value| read(value.get_ref()));
        value
            .transpose()
            .map_err(|problem| self.error(key, problem))
    }

    /// Overwrites `setting`, if the table has `key`.
    pub fn set<T>(
        &mut self,
        key: &'static str,
        setting: &mut T,
        read: impl FnOnce(&'a DeValue<'a>) -> Result<T, String>,
    ) -> Result<(), ConfigError> {
        if let Some(value) = self.get(key, read)? {
            *setting = value;
        }
        Ok(())
    }

    /// Reads the table `[key]`, if there is one.
    pub fn section(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&mut Self) -> Result<(), ConfigError>,
    ) -> Result<(), ConfigError> {
        let Some(value) = self.take(key)? else {
            return Ok(());
        };
        let mend = format!("write it as the section [{}{key}]", self.prefix);
        self.child(key, value, &mend)?.read_whole(read)
    }

    /// Reads each `[[key]]`.
    pub fn list<T>(
        &mut self,
        key: &'static str,
        mut read: impl FnMut(&mut Self) -> Result<T, ConfigError>,
    ) -> Result<Vec<T>, ConfigError> {
        let Some(value) = self.take(key)? else {
            return Ok(Vec::new());
        };
        let mend = format!("start each entry with [[{key}]], in double brackets");
        let items = value.get_ref().as_array();
        let items = items.ok_or_else(|| self.error(key, &mend))?.iter();
        items
            .map(|item| self.child(key, item, &mend)?.read_whole(&mut read))
            .collect()
    }

    /// Reads a table whose keys the user chooses.
    pub fn pairs<T, C: FromIterator<T>>(
        &mut self,
        read: impl Fn(&str, &DeValue<'_>) -> Result<T, String>,
    ) -> Result<C, ConfigError> {
        static NOTHING_LEFT: std::sync::LazyLock<DeTable<'static>> =
            std::sync::LazyLock::new(DeTable::new);
        let pairs = self.entries.iter().map(|(key, value)| {
            let key = key.get_ref();
            read(key, value.get_ref()).map_err(|problem| self.error(key, problem))
        });
        let pairs = pairs.collect();
        self.entries = &NOTHING_LEFT;
        pairs
    }

    /// Where `key` stands, or the table itself when it has no such key: `FILE:LINE: pace.delay`.
    pub fn place(&self, key: &str) -> String {
        let offset = self.spellings(key).last().map(|(offset, _)| offset);
        let line = self.source.place(offset.unwrap_or(self.offset));
        format!("{line}: {}{key}", self.prefix)
    }

    pub fn error(&self, key: &str, problem: impl Into<String>) -> ConfigError {
        ConfigError {
            place: self.place(key),
            problem: problem.into(),
        }
    }

    /// Runs `read`, then objects to whatever it did not ask for.
    pub fn read_whole<T>(
        mut self,
        read: impl FnOnce(&mut Self) -> Result<T, ConfigError>,
    ) -> Result<T, ConfigError> {
        let value = read(&mut self)?;
        self.deny_unknown()?;
        Ok(value)
    }

    pub fn deny_unknown(&self) -> Result<(), ConfigError> {
        let is_known = |key: &str| {
            self.known
                .iter()
                .any(|known| key.eq_ignore_ascii_case(known))
        };
        let unknown = self.entries.keys().filter(|key| !is_known(key.get_ref()));
        let Some(key) = unknown.min_by_key(|key| key.span().start) else {
            return Ok(());
        };
        let written = key.get_ref().to_lowercase();
        let distances =
            (self.known.iter()).map(|known| (strsim::damerau_levenshtein(&written, known), known));
        let mend = match distances.min() {
            Some((..=2, nearest)) => format!("did you mean {nearest}?"),
            _ => format!("the keys here are {}", self.known.join(", ")),
        };
        Err(self.error(key.get_ref(), format!("unknown key; {mend}")))
    }

    fn take(&mut self, key: &'static str) -> Result<Option<&'a Spanned<DeValue<'a>>>, ConfigError> {
        self.known.push(key);
        let mut values = self.spellings(key).map(|(_, value)| value);
        match (values.next(), values.next()) {
            (value, None) => Ok(value),
            _ => Err(self.error(key, "given twice, in different letter case; keep one")),
        }
    }

    fn spellings(&self, key: &str) -> impl Iterator<Item = (usize, &'a Spanned<DeValue<'a>>)> {
        (self.entries.iter())
            .filter(move |(written, _)| written.get_ref().eq_ignore_ascii_case(key))
            .map(|(written, value)| (written.span().start, value))
    }

    fn child(
        &self,
        key: &str,
        value: &'a Spanned<DeValue<'a>>,
        mend: &str,
    ) -> Result<Self, ConfigError> {
        let entries = value.get_ref().as_table();
        Ok(Self {
            source: self.source,
            prefix: format!("{}{key}.", self.prefix),
            offset: value.span().start,
            entries: entries.ok_or_else(|| self.error(key, mend))?,
            known: Vec::new(),
        })
    }
}
