//! Chooses packages from conda-forge's index.

use rattler_conda_types::{MatchSpec, RepoDataRecord, Subdir};
use rattler_repodata_gateway::Gateway;
use rattler_solve::{SolverImpl, SolverTask, resolvo::Solver};
use rattler_virtual_packages::{VirtualPackageOverrides, VirtualPackages};

use crate::{Error, channel, client};

pub(crate) async fn solve(packages: &[String], platform: Subdir) -> Result<Vec<RepoDataRecord>, Error> {
    let gateway = Gateway::builder()
        .with_client(client()?)
        .with_cache_dir(windvane_lab::home()?.join("index"))
        .finish();
    let solved = async {
        let specs: Vec<MatchSpec> = packages.iter().map(|spec| spec.parse()).collect::<Result<_, _>>()?;
        let found =
            gateway.query([channel()], [platform, Subdir::NoArch], specs.clone()).recursive(true).await?;
        let system = VirtualPackages::detect(&VirtualPackageOverrides::from_env(), None)?;
        let task = SolverTask {
            specs,
            virtual_packages: system.into_generic_virtual_packages().collect(),
            ..SolverTask::from_iter(&found.repodata)
        };
        Ok(Solver.solve(task)?.records)
    };
    solved.await.map_err(|error| Error::Fetch(packages.join(", "), error))
}
