//! The calls about secrets.

use aenv_api_types as api;
use aenv_proto::public as pb;
use aenv_proto::public::update_secret_request::Metadata;

use super::Answer;
use super::client::Client;
use super::fields::{self, given, required, sorted, time, unsorted};

fn secret(secret: api::Secret) -> pb::Secret {
    let api::Secret {
        secret_id,
        name,
        current_version,
        metadata,
        created_at,
        updated_at,
        randomized_placeholder,
        placeholder,
    } = secret;
    pb::Secret {
        secret_id,
        name,
        version: current_version,
        metadata: unsorted(metadata),
        created_at: Some(time(created_at)),
        updated_at: Some(time(updated_at)),
        placeholder: placeholder.unwrap_or_default(),
        randomized_placeholder,
    }
}

pub async fn create(client: Client, request: pb::CreateSecretRequest) -> Answer<pb::Secret> {
    let pb::CreateSecretRequest { name, value, metadata, randomized_placeholder } = request;
    let (metadata, randomized_placeholder) = (Some(sorted(metadata)), Some(randomized_placeholder));
    let body = api::NewSecret { name, value, metadata, randomized_placeholder };
    client.call(api::CreateSecret { body }).await.map(secret)
}

pub async fn get(client: Client, pb::SecretRequest { secret: id }: pb::SecretRequest) -> Answer<pb::Secret> {
    let query = api::SecretQuery { include_placeholder: Some(true) };
    client.call(api::GetSecret { id: required("secret", id)?, query }).await.map(secret)
}

pub async fn list(client: Client, request: pb::ListSecretsRequest) -> Answer<pb::ListSecretsResponse> {
    let pb::ListSecretsRequest { page_size, page_token } = request;
    let query = api::Paging { limit: fields::limit(page_size), next_token: given(page_token) };
    let (secrets, next_page_token) = fields::page(client.call(api::ListSecrets { query }).await?, secret);
    Ok(pb::ListSecretsResponse { secrets, next_page_token })
}

pub async fn update(client: Client, request: pb::UpdateSecretRequest) -> Answer<pb::Secret> {
    let pb::UpdateSecretRequest { secret: id, value, metadata } = request;
    let body = api::SecretUpdate { value, metadata: metadata.map(|Metadata { pairs }| sorted(pairs)) };
    client.call(api::UpdateSecret { id: required("secret", id)?, body }).await.map(secret)
}

pub async fn delete(client: Client, pb::SecretRequest { secret: id }: pb::SecretRequest) -> Answer<()> {
    client.call(api::DeleteSecret { id: required("secret", id)? }).await
}
