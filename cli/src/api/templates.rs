//! The calls about finished templates.

use aenv_api_types::{
    DeleteTemplate, ListTemplates, Paging, PushOptions, PushTemplate, Pushed, Template, WarmOptions, WarmTemplate,
    Warmed,
};

use super::Api;
use crate::error::Result;

pub fn template_name(template: &Template) -> &str {
    template.names.first().unwrap_or(&template.template_id)
}

impl Api {
    /// Lists the templates by name.
    pub async fn templates(&self) -> Result<Vec<Template>> {
        let mut all = self.all_pages(|next_token| ListTemplates { query: Paging { limit: None, next_token } }).await?;
        all.sort_by(|one, other| template_name(one).cmp(template_name(other)));
        Ok(all)
    }

    /// Deletes a template. If `name` has the form `name:tag`, the node removes only that tag.
    pub async fn delete_template(&self, name: &str) -> Result<()> {
        self.call(DeleteTemplate { id: name.to_owned() }).await
    }

    pub async fn push(&self, source: &str, body: PushOptions) -> Result<Pushed> {
        self.call_without_limit(PushTemplate { id: source.to_owned(), body }).await
    }

    pub async fn warm(&self, source: &str, body: WarmOptions) -> Result<Warmed> {
        self.call_without_limit(WarmTemplate { id: source.to_owned(), body }).await
    }
}
