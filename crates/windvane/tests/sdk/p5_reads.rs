//! Reads are cached, never older than our own writes, and become dependencies.

use crate::fixture::*;

fn reads_of(operator: &RunningOperator, path: &str) -> usize {
    operator
        .link()
        .requests()
        .iter()
        .filter(|request| !request.is_write() && request.path.contains(path))
        .count()
}

#[tokio::test]
async fn just_the_objects_that_read_a_secret_run_again_when_it_appears_changes_or_goes() {
    let (cluster, operator) = start(script!(Maps, |widget, cx| {
        let login = windvane::Credentials::from(cx.require::<Secret>(widget.name_any()).await?);
        let host = login.text("host")?.to_owned();
        cx.status(|status| status.note = host);
        Ok(Next::Done)
    }))
    .await;
    cluster.apply(build::secret("bystander", [("host", "b")])).await;
    cluster.apply(widget("bystander", "")).await;
    cluster.ready::<Widget>("bystander").await;
    assert!(
        cluster.condition::<Widget>("w", "Reconciling", "InputMissing").await.ends_with("/w does not exist")
    );
    operator.has_passed::<Widget>("bystander", 1).await;
    nudge(&cluster, &operator).await;
    let bystanders = operator.passes::<Widget>("bystander").len();

    for host in ["one", "two"] {
        cluster.apply(build::secret("w", [("host", host)])).await;
        noted(&cluster, host).await;
    }
    let reads = reads_of(&operator, "/secrets");
    nudge(&cluster, &operator).await;
    assert_eq!(reads_of(&operator, "/secrets"), reads);
    cluster.delete::<Secret>("w").await;
    cluster.condition::<Widget>("w", "Reconciling", "InputMissing").await;
    assert_eq!(operator.passes::<Widget>("bystander").len(), bystanders);
}

#[tokio::test]
async fn nothing_is_listed_whole_but_the_parents() {
    let (cluster, operator) = start(script!(Maps, |_, cx| {
        cx.get::<Secret>("one").await?;
        cx.apply(config_map("child", "1")).await.map(|_| Next::Done)
    }))
    .await;
    cluster.ready::<Widget>("w").await;
    let lists = operator.link().requests().into_iter().filter(|request| request.param("limit").is_some());
    let mut lists: Vec<String> = lists
        .map(|list| {
            format!(
                "{} {} {}",
                list.path.rsplit('/').next().unwrap(),
                list.param("limit").unwrap(),
                list.param("labelSelector").unwrap()
            )
        })
        .collect();
    lists.sort();
    assert_eq!(lists, ["configmaps 500 windvane.dev/operator=widgets", "secrets 1 ", "widgets 500 "]);
}

#[tokio::test]
async fn a_read_is_never_older_than_our_own_write_however_the_watches_lag() {
    let cluster = TestCluster::new().await;
    let gate = Gate::default();
    let counting = script!(Maps, [gate], |widget, cx| {
        gate.pass().await;
        let round = widget.status.as_ref().map_or(0, |status| status.count);
        let everything = async || -> Result<[Vec<String>; 3]> {
            let values = |maps: Vec<ConfigMap>| {
                maps.iter().filter(|map| map.name_any() == "n").map(|map| value(map).to_owned()).collect()
            };
            let (by_name, listed) =
                (cx.get::<ConfigMap>("n").await?.into_iter().collect(), cx.list(Query::all()).await?);
            Ok([values(by_name), values(cx.children().await?), values(listed)])
        };
        let expected =
            |round: i32| [(); 3].map(|()| Vec::from_iter((1..6).contains(&round).then(|| round.to_string())));
        assert_eq!(everything().await?, expected(round));
        if round < 5 {
            // The reply to one of these writes is lost, which must make no difference.
            drop(cx.apply(config_map("n", &(round + 1).to_string())).await);
        } else {
            cx.prune().await?;
        }
        assert_eq!(everything().await?, expected(round + 1));
        cx.status(|status| status.count = (round + 1).min(6));
        Ok(if round < 5 { Next::poll("counting", Duration::from_millis(1)) } else { Next::Done })
    });
    let operator = cluster.run(counting).await;
    cluster.apply(widget("w", "")).await;
    gate.reached(&cluster).await;
    operator.link().lag_watches();
    operator.link().lose_reply("/configmaps/n");
    gate.open();
    assert_eq!(cluster.ready::<Widget>("w").await.status.unwrap().count, 6);

    operator.link().heal();
    nudge(&cluster, &operator).await;
    assert!(operator.passes::<Widget>("w").iter().all(|ending| matches!(ending, Ending::Next(_))));
}

#[tokio::test]
async fn a_fetch_sees_past_a_lagging_cache() {
    let gate = Gate::default();
    let (cluster, operator) = start(script!(Maps, [gate], |_, cx| {
        cx.get::<Secret>("input").await?;
        cx.list(Query::<Secret>::all()).await?;
        gate.pass().await;
        let seen = [
            cx.get::<Secret>("input").await?.is_some(),
            !cx.list(Query::<Secret>::all()).await?.is_empty(),
            cx.fetch::<Secret>("input").await?.is_some(),
            !cx.fetch_list(Query::<Secret>::all()).await?.is_empty(),
        ];
        cx.status(|status| status.note.push_str(&format!("{seen:?}")));
        Ok(Next::Done)
    }))
    .await;
    gate.reached(&cluster).await;
    operator.link().lag_watches();
    cluster.apply(build::secret("input", [("a", "b")])).await;
    gate.open();
    assert!(
        cluster.ready::<Widget>("w").await.status.unwrap().note.starts_with("[false, false, true, true]")
    );
}

#[tokio::test]
async fn changes_inside_a_gap_of_the_watches_are_found() {
    let (cluster, operator) = start(script!(Maps, |widget, cx| {
        let input = cx.get::<Secret>("input").await?.is_some();
        cx.apply(config_map(&widget.name_any(), &input.to_string())).await.map(|_| Next::Done)
    }))
    .await;
    cluster.ready::<Widget>("w").await;
    for plural in ["widgets", "configmaps", "secrets"] {
        watching(&cluster, &operator, plural).await;
    }
    operator.link().lag_watches();
    cluster.apply(build::secret("input", [("a", "b")])).await;
    cluster.apply(widget("new", "")).await;
    operator.link().expire_watches();
    cluster.until::<ConfigMap>("w", |map| value(map) == "true").await;
    cluster.ready::<Widget>("new").await;
    assert!(!operator.log().contains("ERROR"));
}

const BY_TYPE: Index<Secret> = Index::new("type", |secret| secret.type_.clone().into_iter().collect());

#[tokio::test]
async fn lists_by_label_and_by_index_are_cached_and_follow_their_members() {
    let cluster = TestCluster::new().await;
    let far = cluster.add_namespace("far").await;
    let lister = script!(Maps, |widget, cx| {
        let query = match &*widget.spec.mode {
            "index" => Query::all().everywhere().indexed(&BY_TYPE, "example.com/gold"),
            team => Query::all().label("team", team),
        };
        let found = cx.list::<Secret>(query).await?;
        cx.status(|status| status.note = found.iter().map(ResourceExt::name_any).collect());
        Ok(Next::Done)
    });
    let operator = cluster.run(lister).also_in(&far).await;
    let secret = async |namespace: &str, name: &str, team: &str, type_: &str| {
        let secret = json!({"metadata": {"namespace": namespace, "name": name, "labels": {"team": team}}, "type": type_});
        cluster.try_apply::<Secret>(&secret).await.unwrap();
    };
    secret(&far, "f", "red", "example.com/gold").await;
    secret(cluster.namespace(), "a", "red", "Opaque").await;
    cluster.apply(widget("w", "red")).await;
    noted(&cluster, "a").await;
    watching(&cluster, &operator, "secrets").await;
    let reads = reads_of(&operator, "/secrets");
    secret(cluster.namespace(), "b", "red", "example.com/gold").await;
    noted(&cluster, "ab").await;
    secret(cluster.namespace(), "a", "blue", "Opaque").await;
    noted(&cluster, "b").await;
    assert_eq!(reads_of(&operator, "/secrets"), reads);

    respec(&cluster, json!({"mode": "index"})).await;
    noted(&cluster, "bf").await;
    cluster.delete::<Secret>((&far, "f")).await;
    noted(&cluster, "b").await;
    respec(&cluster, json!({"mode": "red,x=y"})).await;
    assert!(cluster.condition::<Widget>("w", "Stalled", "Invalid").await.contains("is not a label value"));
}

#[tokio::test]
async fn a_selector_for_each_parent_does_not_mean_a_watch_for_each() {
    let (cluster, operator) = start(script!(Maps, |_, cx| {
        let mut found = String::new();
        for team in 0..100 {
            let members = cx.list::<Secret>(Query::all().label("team", &team.to_string())).await?;
            found.extend(members.iter().map(|member| format!("{team}:{}", member.name_any())));
        }
        cx.status(|status| status.note = found);
        Ok(Next::Done)
    }))
    .await;
    cluster.ready::<Widget>("w").await;
    cluster.try_apply::<Secret>(&json!({"metadata": {"name": "s", "labels": {"team": "99"}}})).await.unwrap();
    noted(&cluster, "99:s").await;
    let watches = operator
        .link()
        .requests()
        .into_iter()
        .filter(|request| request.is_watch() && request.path.ends_with("secrets"));
    assert!(watches.count() <= 33);
}

#[tokio::test]
async fn it_watches_one_several_or_all_namespaces() {
    for watched in [1, 2, 3] {
        let cluster = TestCluster::new().await;
        let namespaces = [
            cluster.namespace().to_owned(),
            cluster.add_namespace("two").await,
            cluster.add_namespace("three").await,
        ];
        let launch =
            cluster.run(script!(Maps, |_, cx| cx.apply(config_map("child", "1")).await.map(|_| Next::Done)));
        let _operator = match watched {
            1 => launch.await,
            2 => launch.also_in(&namespaces[1]).await,
            _ => launch.all_namespaces().await,
        };
        for namespace in namespaces.iter().rev() {
            cluster
                .try_apply::<Widget>(&json!({"metadata": {"name": "w", "namespace": namespace}, "spec": {}}))
                .await
                .unwrap();
        }
        for namespace in &namespaces[..watched] {
            cluster.ready::<Widget>((namespace, "w")).await;
        }
        for (at, namespace) in namespaces.iter().enumerate() {
            assert_eq!(cluster.get::<ConfigMap>((namespace, "child")).await.is_some(), at < watched);
        }
    }
}
