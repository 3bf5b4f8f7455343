//! Each shell's syntax for setting a variable, quoted so that no value is ever run as code.

#[derive(Debug, Clone, Copy, Default, clap::ValueEnum)]
pub enum Shell {
    #[default]
    #[value(alias = "bash", alias = "zsh")]
    Sh,
    Fish,
    #[value(alias = "pwsh")]
    Powershell,
    Dotenv,
}

impl Shell {
    pub fn assignment(self, name: &str, value: &str) -> String {
        match self {
            Self::Sh => format!("export {name}={}", sh_quoted(value)),
            Self::Fish => format!(
                "set -gx {name} '{}';",
                value.replace('\\', r"\\").replace('\'', r"\'")
            ),
            Self::Powershell => {
                // PowerShell treats typographic quotes as plain ones, so they are doubled too.
                let is_quote = |c: &char| matches!(c, '\'' | '\u{2018}'..='\u{201B}');
                let doubled = value
                    .chars()
                    .flat_map(|c| Some(c).filter(is_quote).into_iter().chain([c]));
                format!("$env:{name} = '{}'", doubled.collect::<String>())
            }
            // Unquoted where possible, because `docker run --env-file` keeps quotes as part of the
            // value.
            Self::Dotenv
                if value
                    .chars()
                    .all(|c| c.is_alphanumeric() || "/:,._-@=%+".contains(c)) =>
            {
                format!("{name}={value}")
            }
            Self::Dotenv if !value.contains(['\'', '\n', '\\']) => format!("{name}='{value}'"),
            Self::Dotenv => {
                let escaped = value
                    .replace('\\', r"\\")
                    .replace('"', r#"\""#)
                    .replace('$', r"\$");
                format!(
                    "{name}=\"{}\"",
                    escaped.replace('`', r"\`").replace('\n', r"\n")
                )
            }
        }
    }
}

/// `text` as one word of sh.
pub fn sh_quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_escapes_its_quotes() {
        let value = "a'$(b)\\’";
        for (shell, line) in [
            (Shell::Sh, r"export X='a'\''$(b)\’'"),
            (Shell::Fish, r"set -gx X 'a\'$(b)\\’';"),
            (Shell::Powershell, r"$env:X = 'a''$(b)\’’'"),
            (Shell::Dotenv, r#"X="a'\$(b)\\’""#),
        ] {
            assert_eq!(shell.assignment("X", value), line);
        }
        assert_eq!(Shell::Dotenv.assignment("X", "http://h:1"), "X=http://h:1");
    }
}
