//! E2B's volumes. Making and deleting one takes the API key, and its content takes its own token.

#[path = "volumes_content.rs"]
mod content;

use std::sync::Arc;

use aenv_volumes::{Error, VolumeInfo, Volumes};
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::get;
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Answer;
use super::extract::{Body, Id};
use crate::error::ApiError;

type InUse = dyn Fn(&str) -> Option<String> + Send + Sync;

struct Control {
    volumes: Arc<Volumes>,
    domain: String,
    in_use: Box<InUse>,
}

/// The routes that go behind the API key, and those that check a volume's token themselves.
/// `in_use` names a sandbox that has the volume with that id mounted.
pub fn routers(
    volumes: Arc<Volumes>,
    domain: String,
    in_use: impl Fn(&str) -> Option<String> + Send + Sync + 'static,
) -> (Router, Router) {
    let control = Router::new()
        .route("/volumes", get(list).post(create))
        .route("/volumes/{id}", get(detail).delete(delete))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| wrong_method(&method, &uri))
        .with_state(Arc::new(Control { volumes: volumes.clone(), domain, in_use: Box::new(in_use) }));
    (control, content::router(volumes))
}

fn wrong_method(method: &Method, uri: &Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}

impl Control {
    fn view(&self, VolumeInfo { id, name, token }: &VolumeInfo) -> Json<Value> {
        Json(json!({"volumeID": id, "name": name, "token": token, "domain": self.domain}))
    }
}

#[derive(Deserialize)]
struct NewVolume {
    name: String,
}

async fn create(State(control): State<Arc<Control>>, Body(new): Body<NewVolume>) -> Answer<(StatusCode, Json<Value>)> {
    let volumes = control.volumes.clone();
    Ok((StatusCode::CREATED, control.view(&blocking(move || volumes.create(&new.name)).await?)))
}

async fn list(State(control): State<Arc<Control>>) -> Json<Value> {
    Json(control.volumes.list().iter().map(|volume| json!({"volumeID": volume.id, "name": volume.name})).collect())
}

async fn detail(State(control): State<Arc<Control>>, Id(id): Id) -> Answer<Json<Value>> {
    Ok(control.view(control.volumes.volume(&id)?.info()))
}

async fn delete(State(control): State<Arc<Control>>, Id(id): Id) -> Answer<StatusCode> {
    control.volumes.volume(&id)?;
    if let Some(sandbox) = (control.in_use)(&id) {
        let message = format!("volume {id} is mounted in sandbox {sandbox}; kill that first");
        return Err(ApiError::new(StatusCode::CONFLICT, message));
    }
    blocking(move || control.volumes.delete(&id)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::from)?
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::UnknownVolume(_) | Error::NotFound => StatusCode::NOT_FOUND,
            Error::VolumeName | Error::NameTooLong | Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::NameTaken(_) | Error::TooManyVolumes | Error::Exists | Error::IsDirectory | Error::NotDirectory => {
                StatusCode::CONFLICT
            }
            _ if error.is_full() => StatusCode::INSUFFICIENT_STORAGE,
            _ => {
                tracing::error!("{error}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        Self::new(status, error.to_string())
    }
}
