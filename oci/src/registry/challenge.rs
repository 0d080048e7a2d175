//! The `WWW-Authenticate` header.

use std::collections::HashMap;

use reqwest::header::{HeaderMap, WWW_AUTHENTICATE};

#[derive(Debug, Clone, PartialEq)]
pub enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String>, scope: Option<String> },
}

/// Splits at the commas outside quotes, and removes the quotes.
fn items(header: &str) -> Vec<String> {
    let (mut items, mut item, mut quoted) = (Vec::new(), String::new(), false);
    let mut letters = header.chars();
    while let Some(letter) = letters.next() {
        match letter {
            '"' => quoted = !quoted,
            '\\' if quoted => item.extend(letters.next()),
            ',' if !quoted => items.push(std::mem::take(&mut item)),
            letter => item.push(letter),
        }
    }
    items.push(item);
    items
}

impl Challenge {
    /// Picks the Bearer challenge if the registry offers it, and otherwise Basic.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let (mut scheme, mut basic, mut bearer) = (String::new(), false, HashMap::new());
        for item in headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok()).flat_map(items) {
            let (head, value) = item.split_once('=').map_or((&*item, None), |(head, value)| (head, Some(value)));
            let mut words = head.split_whitespace().map(str::to_ascii_lowercase);
            let key = value.and_then(|_| words.next_back());
            scheme = words.next().unwrap_or(scheme);
            basic |= scheme == "basic";
            if scheme == "bearer" {
                bearer.extend(key.zip(value.map(|value| value.trim().to_owned())));
            }
        }
        match bearer.remove("realm") {
            Some(realm) => {
                Some(Self::Bearer { realm, service: bearer.remove("service"), scope: bearer.remove("scope") })
            }
            None => basic.then_some(Self::Basic),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn challenge(values: &[&str]) -> Option<Challenge> {
        Challenge::of(&values.iter().map(|value| (WWW_AUTHENTICATE, value.parse().unwrap())).collect())
    }

    #[test]
    fn bearer_is_found_among_other_schemes() {
        let expected = Some(Challenge::Bearer {
            realm: "https://auth.test/token?a=b".into(),
            service: Some("a \"b\"".into()),
            scope: Some("repository:a:pull,push".into()),
        });
        let bearer =
            r#"bearer Realm="https://auth.test/token?a=b", service = "a \"b\"",scope="repository:a:pull,push""#;
        assert_eq!(challenge(&[bearer]), expected);
        assert_eq!(challenge(&["Basic realm=other", bearer]), expected);
        assert_eq!(challenge(&[&format!("Negotiate, {bearer}, Basic realm=\"other\"")]), expected);
        assert_eq!(challenge(&["Basic"]), Some(Challenge::Basic));
        assert_eq!(challenge(&["Negotiate", "Bearer"]), None);
    }
}
