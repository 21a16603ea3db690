//! Writing: the compact form is what serde derives, and the readable one is that with white space.

use serde::Serialize;

/// The canonical text of a pattern: two patterns are equal exactly when these are.
pub fn compact(pattern: &impl Serialize) -> String {
    serde_json::to_string(pattern).expect("patterns hold only numbers, lists and named fields")
}

/// Spreads `compact` text over lines, keeping each list of numbers, so each pair, on one.
///
/// The only strings in such text are field names, so every bracket, comma and colon is punctuation.
pub fn indent(compact: &str) -> String {
    let mut text = String::with_capacity(2 * compact.len());
    let mut depth = 0_usize;
    let mut on_one_line = false;
    let mut symbols = compact.chars().peekable();
    while let Some(symbol) = symbols.next() {
        if matches!(symbol, ']' | '}') && !std::mem::take(&mut on_one_line) {
            depth = depth.saturating_sub(1);
            start_line(&mut text, depth);
        }
        text.push(symbol);
        match symbol {
            '[' | '{' if matches!(symbols.peek(), Some('0'..='9' | ']' | '}')) => on_one_line = true,
            '[' | '{' => {
                depth += 1;
                start_line(&mut text, depth);
            }
            ',' if !on_one_line => start_line(&mut text, depth),
            ',' | ':' => text.push(' '),
            _ => {}
        }
    }
    text + "\n"
}

fn start_line(text: &mut String, depth: usize) {
    text.push('\n');
    text.extend(std::iter::repeat_n("  ", depth));
}
