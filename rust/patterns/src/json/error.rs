//! Turns a parser's error into one that a person can act on.

/// Why a text is not a pattern, and where.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}, at `{field}`: {message}")]
pub struct ReadError {
    pub message: String,
    /// Such as `time.active_pairs[3][0]`; empty for the top level.
    pub field: String,
    /// Counted from 1.
    pub line: usize,
    /// Counted from 1, in characters.
    pub column: usize,
}

impl ReadError {
    pub(super) fn new(text: &str, error: &serde_json::Error, path: &serde_path_to_error::Path) -> Self {
        let mut message = error.to_string();
        message.truncate(message.rfind(" at line ").unwrap_or(message.len()));

        // serde_json counts its column in bytes.
        let line = text.split('\n').nth(error.line().saturating_sub(1)).unwrap_or("");
        let read = line.char_indices().take_while(|&(byte, _)| byte < error.column());
        let (column, last) = read.fold((0, None), |(count, _), (_, symbol)| (count + 1, Some(symbol)));

        if text.trim().is_empty() {
            message = "the text is empty, expected a JSON object".into();
        } else if error.is_eof() {
            message += " (the text is cut short, or a bracket is not closed)";
        } else if let Some(hint) = last.filter(|_| error.is_syntax()).and_then(hint) {
            message = format!("{message} ({hint})");
        }
        let field = path.to_string();
        let field = shorten(field.trim_end_matches('?').trim_end_matches('.'));
        Self { message: shorten(&message), field, line: error.line().max(1), column: column.max(1) }
    }
}

/// What people mean when the parser stops at this character.
fn hint(symbol: char) -> Option<&'static str> {
    match symbol {
        '/' | '#' => Some("JSON has no comments"),
        '\'' | '\u{2018}'..='\u{201e}' => Some("JSON takes only straight double quotes"),
        '(' => Some("JSON writes a pair as [row, column]"),
        '`' => Some("remove the Markdown fence around the JSON"),
        'I' => Some("JSON has no Infinity; write a large whole number"),
        'N' => Some("JSON has no None or NaN; dense is written null"),
        '\u{a0}' | '\u{2000}'..='\u{200b}' | '\u{202f}' | '\u{feff}' => {
            Some("there is a non-breaking or invisible character here; use a plain space")
        }
        _ => None,
    }
}

/// Messages quote the input, which may be huge. The cause is at one end or the other.
fn shorten(text: &str) -> String {
    const KEPT: usize = 150;
    match (text.char_indices().nth(KEPT), text.char_indices().nth_back(KEPT)) {
        (Some((head, _)), Some((tail, _))) if head < tail => {
            format!("{} ... {}", &text[..head], &text[tail..])
        }
        _ => text.into(),
    }
}
