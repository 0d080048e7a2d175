//! The records of a catalog that the first release wrote, for the tests that pin the stored names of fields.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// The records of a table, by their keys.
pub fn table(name: &str) -> Map<String, Value> {
    let catalog: Value = serde_json::from_str(include_str!("../../samples/catalog-1.json")).unwrap();
    catalog[name].as_object().expect("the sample has that table").clone()
}

pub fn record(name: &str) -> Value {
    table(name).into_values().next().unwrap()
}

/// Reads `stored` as a `T` and writes it again. Every field must keep its name and its value; new ones may be added.
pub fn assert_round_trip<T: Serialize + DeserializeOwned>(stored: &Value) {
    fn assert_kept(stored: &Value, written: &Value) {
        match stored {
            Value::Object(fields) => {
                fields.iter().for_each(|(name, value)| assert_kept(value, written.get(name).expect(name)));
            }
            Value::Array(items) => {
                assert_eq!(Some(items.len()), written.as_array().map(Vec::len));
                items.iter().enumerate().for_each(|(index, item)| assert_kept(item, &written[index]));
            }
            _ => assert_eq!(stored, written),
        }
    }
    assert_kept(stored, &serde_json::to_value(T::deserialize(stored).unwrap()).unwrap());
}

/// Checks the round trip of every record of a table.
pub fn assert_table<T: Serialize + DeserializeOwned>(name: &str) {
    table(name).values().for_each(assert_round_trip::<T>);
}

#[test]
fn sandboxes_and_manifests_keep_their_fields() {
    assert_table::<super::SandboxInfo>("Sandboxes");
    assert_table::<super::Manifest>("Manifests");
    let mut running = record("Sandboxes");
    (running["state"], running["stay"]) = (serde_json::json!({"Running": {"machine": "a"}}), "b".into());
    assert_round_trip::<super::SandboxInfo>(&running);
}
