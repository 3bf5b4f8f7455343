//! Recognises a name that belongs to a browser or to somebody else's crawler.

/// Names that are recognised anywhere in a crawler's name, as long as they are whole words of it.
const DISTINCTIVE: &[&str] = &[
    "Mozilla",
    "Chrome",
    "Chromium",
    "Firefox",
    "MSIE",
    "AppleWebKit",
    "Googlebot",
    "GoogleOther",
    "GoogleExtended",
    "AdsBotGoogle",
    "MediapartnersGoogle",
    "StorebotGoogle",
    "Bingbot",
    "BingPreview",
    "MSNBot",
    "DuckDuckBot",
    "Baiduspider",
    "YandexBot",
    "Applebot",
    "Amazonbot",
    "FacebookExternalHit",
    "FacebookBot",
    "MetaExternalAgent",
    "Twitterbot",
    "LinkedInBot",
    "Pinterestbot",
    "Slackbot",
    "Discordbot",
    "GPTBot",
    "ChatGPTUser",
    "OAISearchBot",
    "ClaudeBot",
    "PerplexityBot",
    "CCBot",
    "Bytespider",
    "PetalBot",
    "AhrefsBot",
    "SemrushBot",
    "SeznamBot",
    "IAArchiver",
    "ArchiveOrgBot",
];

/// Names that are also everyday words, so they are recognised only as a crawler's entire name.
const COMMON: &[&str] = &[
    "Safari", "Opera", "OPR", "Edge", "Edg", "Brave", "Vivaldi", "Gecko", "WebKit", "Trident",
    "Google", "Bing", "Yandex", "Slurp",
];

/// The browser or crawler that a crawler's name poses as, if any.
pub fn as_name(name: &str) -> Option<&'static str> {
    let words = words(name);
    let whole = words.concat();
    let spells = |known: &&&str| {
        let mut runs = (1..=words.len().min(4)).flat_map(|length| words.windows(length));
        runs.any(|run| run.concat().eq_ignore_ascii_case(known))
    };
    let common = COMMON
        .iter()
        .find(|known| whole.eq_ignore_ascii_case(known));
    common.or_else(|| DISTINCTIVE.iter().find(spells)).copied()
}

/// The browser or crawler that a whole User-Agent poses as, if any.
pub fn as_user_agent(user_agent: &str) -> Option<&'static str> {
    // This prefix is allowed: honest crawlers have long used it, and no browser does.
    let rest = user_agent.strip_prefix("Mozilla/5.0 (compatible;");
    let mut tokens = rest
        .unwrap_or(user_agent)
        .split([' ', '\t', '(', ')', ';', ',', '/']);
    tokens.find_map(as_name)
}

/// Splits a name into words: at whatever is not a letter, and where a capital follows a small
/// letter.
fn words(name: &str) -> Vec<String> {
    let runs = name.split(|c: char| !c.is_ascii_alphabetic());
    runs.flat_map(|run| {
        let is_inside_word = |a: &u8, b: &u8| !(a.is_ascii_lowercase() && b.is_ascii_uppercase());
        run.as_bytes().chunk_by(is_inside_word)
    })
    .map(|word| String::from_utf8_lossy(word).into_owned())
    .collect()
}
