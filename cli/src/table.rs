//! Text in aligned columns.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

/// Escapes control characters, so that text from users or guests is safe to print on a terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

pub fn print<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    lines(header, rows).iter().try_for_each(|line| writeln!(io::stdout(), "{line}"))
}

pub fn lines<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let printable = |cell: String| printable(&cell);
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(rows).map(|row| row.map(printable)).collect();
    let widths: [usize; N] = std::array::from_fn(|at| rows.iter().map(|row| row[at].width()).max().unwrap_or(0));
    // The padding of `format!` counts characters, but a terminal gives a character zero, one or two columns.
    let padded = |(cell, width): (&String, usize)| format!("{cell}{}  ", " ".repeat(width - cell.width()));
    let line = |row: &[String; N]| String::from_iter(row.iter().zip(widths).map(padded));
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
}

pub fn bytes(count: u64) -> String {
    let units = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    match units.into_iter().find(|(_, size)| count >= *size) {
        Some((unit, size)) => format!("{:.1} {unit}", count as f64 / size as f64),
        None => format!("{count} B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_beside_wide_and_combining_characters() {
        let rows = [["日本語", "wide"], ["e\u{301}", "combining"]].map(|row| row.map(str::to_owned));
        assert_eq!(lines(["NAME", "KIND"], rows), ["NAME    KIND", "日本語  wide", "e\u{301}       combining"]);
    }
}
