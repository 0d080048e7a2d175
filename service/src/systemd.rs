//! Notifies systemd of readiness, and feeds its watchdog. Without systemd, this module does nothing.

use std::time::Duration;

use sd_notify::NotifyState;

const KEEPALIVES_PER_PERIOD: u32 = 4;

/// Tells systemd that the service is ready, and then sends a watchdog keepalive each time that `probe` returns.
pub async fn supervise<Probe: Future>(probe: impl Fn() -> Probe) {
    tell(NotifyState::Ready);
    let mut micros = 0;
    while sd_notify::watchdog_enabled(false, &mut micros) {
        probe().await;
        tell(NotifyState::Watchdog);
        tokio::time::sleep(Duration::from_micros(micros) / KEEPALIVES_PER_PERIOD).await;
    }
}

fn tell(state: NotifyState) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::warn!("cannot reach systemd: {error}");
    }
}
