//! The flags that select calls, for `stat`, `edges` and `tap`, and the query that passes them to an agent.

use form_urlencoded::Serializer;
use rhumb_traffic::{CallFilter, Resource};

use super::flags::object_name;

#[derive(clap::Args, Clone, Default)]
pub struct CallFlags {
    /// Only calls from this: deploy/NAME or the like, NS/deploy/NAME, NS/POD or ns/NS
    #[arg(long, value_name = "RESOURCE")]
    pub from: Option<Resource>,
    /// Only calls to this, which may also be svc/NAME or a host
    #[arg(long, value_name = "RESOURCE")]
    pub to: Option<Resource>,
    /// Only this namespace's calls, and where to look for a KIND/NAME
    #[arg(short, long, value_name = "NS", value_parser = object_name)]
    pub namespace: Option<String>,
}

impl CallFlags {
    pub fn filter(&self) -> CallFilter {
        let [from, to] = [&self.from, &self.to]
            .map(|given| Some(given.as_ref()?.within(self.namespace.as_deref())));
        CallFilter { namespace: self.namespace.clone(), from, to }
    }

    /// A page with these flags and `more` as its query.
    pub fn page(&self, path: &str, more: &[(&str, String)]) -> String {
        let CallFilter { namespace, from, to } = self.filter();
        let text = |resource: Option<Resource>| resource.as_ref().map(Resource::to_string);
        let own = [("namespace", namespace), ("from", text(from)), ("to", text(to))];
        let mut query = Serializer::new(String::new());
        query
            .extend_pairs(own.into_iter().filter_map(|(key, value)| Some((key, value?))))
            .extend_pairs(more);
        format!("{path}?{}", query.finish())
    }
}
