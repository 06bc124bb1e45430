use windvane::{PreviousOperator, prelude::*};

/// A notebook server with a volume and a password.
#[windvane::resource(group = "example.com", version = "v1")]
pub struct NotebookSpec {
    /// The server's image.
    pub image: String,
}

struct Notebooks;

#[windvane::reconciler(owns(Deployment, Service, Secret, PersistentVolumeClaim))]
impl Reconciler for Notebooks {
    type Resource = Notebook;

    async fn reconcile(&self, notebook: &Notebook, cx: &Context<Self>) -> Result<Next> {
        let name = notebook.name_any();
        cx.credentials(format!("{name}-login")).password("password").retained().await?;
        cx.apply(build::volume_claim(&format!("{name}-data"), "512Mi")).retained().await?;

        // The old operator's own functions build these, so the pods stay as they are.
        cx.apply(crate::old::service(&name)).await?;
        let deployment = cx.apply(crate::old::deployment(&name, &notebook.spec.image)).await?;
        cx.prune().await?;
        Ok(if deployment.is_ready() { Next::Done } else { Next::wait("the pod is starting") })
    }
}

pub fn operator() -> Operator {
    let previous = PreviousOperator::new("notebook-controller").finalizer("notebooks.example.com/cleanup");
    Operator::new("notebooks").control(Notebooks).replaces(previous)
}
