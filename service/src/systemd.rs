//! Readiness and the watchdog. Without systemd these do nothing.

use std::time::Duration;

use sd_notify::NotifyState;

const SIGNS_PER_PERIOD: u32 = 4;

/// Says that the service is ready, and then that it is alive, each time that `probe` returns.
pub async fn supervise<Probe: Future>(probe: impl Fn() -> Probe) {
    tell(NotifyState::Ready);
    let mut micros = 0;
    while sd_notify::watchdog_enabled(false, &mut micros) {
        probe().await;
        tell(NotifyState::Watchdog);
        tokio::time::sleep(Duration::from_micros(micros) / SIGNS_PER_PERIOD).await;
    }
}

fn tell(state: NotifyState) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::warn!("cannot reach systemd: {error}");
    }
}
