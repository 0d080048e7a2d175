//! Guards that keep a value from being collected. Only a [`Pinned`] counts, so the owner's own copies of a value, and
//! those that it hands out for reading, never change what is deleted.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The owner's side of a value, which keeps nothing.
pub struct Pinnable<T> {
    value: Arc<T>,
    pins: Arc<AtomicUsize>,
}

/// Keeps a value's [`Pinnable`] pinned until it is dropped.
pub struct Pinned<T>(Pinnable<T>);

impl<T> Pinnable<T> {
    pub fn new(value: T) -> Self {
        Self { value: value.into(), pins: Arc::default() }
    }

    pub fn pin(&self) -> Pinned<T> {
        self.pins.fetch_add(1, Ordering::SeqCst);
        Pinned(self.clone())
    }

    pub fn is_pinned(&self) -> bool {
        self.pins.load(Ordering::SeqCst) > 0
    }

    /// The value alone, for reading.
    pub fn value(&self) -> Arc<T> {
        self.value.clone()
    }
}

impl<T> Pinned<T> {
    pub fn new(value: T) -> Self {
        Pinnable::new(value).pin()
    }

    /// The side of the value that its owner keeps.
    pub fn pinnable(&self) -> Pinnable<T> {
        self.0.clone()
    }
}

impl<T> Clone for Pinnable<T> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), pins: self.pins.clone() }
    }
}

impl<T> Clone for Pinned<T> {
    fn clone(&self) -> Self {
        self.0.pin()
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        self.0.pins.fetch_sub(1, Ordering::SeqCst);
    }
}

impl<T> Deref for Pinnable<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Deref for Pinned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_guards_pin() {
        let guard = Pinned::new(1);
        let (owner, second) = (guard.pinnable(), guard.clone());
        let _copies = (owner.clone(), owner.value());
        drop(guard);
        assert!(owner.is_pinned());
        drop(second);
        assert!(!owner.is_pinned());
    }
}
