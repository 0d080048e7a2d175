use std::time::Duration;

use aenv_oci::Config;

use super::*;

fn pairs(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

fn with_args(text: &str, args: &[(&str, &str)]) -> Result<Dockerfile, Refusal> {
    Dockerfile::parse(text, &pairs(args).into_iter().collect(), None)
}

/// Reads the target as a node does, on an image whose only variable is `FROM_IMAGE`.
fn built(file: &Dockerfile) -> (Vec<Action>, State) {
    let env = pairs(&[("FROM_IMAGE", "a  b")]).into_iter().collect();
    let (mut state, mut steps) = (State::of_image(Config { env, ..Config::default() }), Vec::new());
    for stage in Vec::from_iter(file.lineage()).into_iter().rev() {
        steps = file.steps(stage.number, &mut state).unwrap();
    }
    (steps.into_iter().map(|step| step.action).collect(), state)
}

/// Reads `text`, which starts on line 2 of the Dockerfile.
fn actions(text: &str) -> Vec<Action> {
    built(&with_args(&format!("FROM x\n{text}"), &[]).unwrap()).0
}

fn run(variables: &[(&str, &str)], script: &str) -> Action {
    let program = ["/bin/sh", "-c", script].map(str::to_owned).into();
    Action::Run(Run { program, variables: pairs(variables).into_iter().collect(), ..Run::default() })
}

fn env(variables: &[(&str, &str)]) -> Action {
    Action::Env(pairs(variables))
}

fn path(pattern: &str) -> Source {
    Source::Path { pattern: pattern.to_owned(), unpack: false }
}

fn copy(sources: &[Source], destination: &str) -> Copy {
    Copy { sources: sources.to_vec(), destination: destination.to_owned(), ..Copy::default() }
}

fn image(name: &str) -> Base {
    Base::Image(name.parse().unwrap())
}

/// Returns what the last step really prints.
fn printed(text: &str) -> String {
    let Some(Action::Run(run)) = actions(text).pop() else { panic!("the last step is no RUN") };
    let done =
        std::process::Command::new(&run.program[0]).args(&run.program[1..]).envs(run.variables).output().unwrap();
    assert!(done.status.success(), "{text}: {done:?}");
    String::from_utf8(done.stdout).unwrap()
}

#[test]
fn other_spellings_read_like_the_clean_file() {
    let clean = "FROM x\nENV A=1 B=2\nRUN a && b\nRUN cat <<EOF\n# kept\n\nEOF\n";
    let spellings = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        "# hi\n\n  from\tx as y\nenv A=1 \\\n  B=2\nRun a \\ \t\n  # why\n\n&& b\nrun cat <<EOF\n# kept\n\nEOF"
            .to_owned(),
        "\u{feff}# syntax=a/b\r\n# Escape = `\r\n".to_owned() + &clean.replace("&& ", "&& `\n"),
        "# a comment ends the directives\n# escape=`\n".to_owned() + &clean.replace("&& ", "&& \\\n"),
    ];
    for text in spellings {
        assert_eq!(
            built(&with_args(&text, &[]).unwrap()).0,
            [env(&[("A", "1"), ("B", "2")]), run(&[], "a && b"), run(&[], "cat <<EOF\n# kept\n\nEOF")],
            "{text:?}"
        );
    }
}

#[test]
fn env_has_dockers_quotes_and_escapes() {
    assert_eq!(
        actions(r#"ENV A="x  y" B=x\ y C='$z "\' D="\"\$\n" E= F=a=b "G"=$ H=é#"#),
        [env(&[
            ("A", "x  y"),
            ("B", "x y"),
            ("C", r#"$z "\"#),
            ("D", r#""$\n"#),
            ("E", ""),
            ("F", "a=b"),
            ("G", "$"),
            ("H", "é#")
        ])]
    );
    assert_eq!(actions("ENV A   two  \"old\" words=1"), [env(&[("A", "two  old words=1")])]);
    let windows = with_args("# escape=`\nFROM x\nENV A=c:\\dir` b", &[]).unwrap();
    assert_eq!(built(&windows).0, [env(&[("A", r"c:\dir b")])]);
}

#[test]
fn the_images_variables_work_everywhere_and_a_source_that_needs_one_may_be_anything() {
    let text = "FROM x\nARG OLD=$FROM_IMAGE\nENV FROM_IMAGE=\"${FROM_IMAGE% *}\" B=${FROM_IMAGE:?}\nCOPY $OLD ${HOME:-/d}\n\
                COPY a $FROM_IMAGE";
    let file = with_args(text, &[]).unwrap();
    let copies = [copy(&[path("a  b")], "/d"), copy(&[path("a")], "a ")].map(Action::Copy);
    assert_eq!(built(&file).0, [&[env(&[("FROM_IMAGE", "a "), ("B", "a  b")])], &copies[..]].concat());
    assert_eq!(Vec::from_iter(file.outlined_steps().flat_map(|step| step.action.context_sources())), [".", "a"]);
}

#[test]
fn operators_work_as_in_a_shell() {
    let cases = [
        ("${V%.*} ${V%%.*} ${V#*.} ${V##*.} ${V#x}", "3.12 3 12.1 1 3.12.1"),
        ("${V/./_} ${V//./} ${V/1*/x}", "3_12.1 3121 3.x"),
        ("${E:-a},${E-a},${E:+a},${E+a},${U-a},${U+a},${V:?}", "a,,,a,a,,3.12.1"),
    ];
    for (written, value) in cases {
        assert_eq!(actions(&format!("ARG V=3.12.1 E= U\nENV A {written}")), [env(&[("A", value)])]);
    }
}

#[test]
fn args_before_from_need_declaring_again() {
    let text =
        "ARG TAG=1 GIVEN=no HIDDEN=h\nFROM --platform=$BUILDPLATFORM x:${TAG}$NONE\nARG TAG GIVEN TARGETARCH\nRUN a";
    let file = with_args(text, &[("GIVEN", "yes"), ("TYPO", "1"), ("no_proxy", "n")]).unwrap();
    assert_eq!(file.stages[0].base, image("x:1"));
    assert_eq!(
        built(&file).0,
        [run(&[("GIVEN", "yes"), ("TAG", "1"), ("TARGETARCH", "amd64"), ("no_proxy", "n")], "a")]
    );
    assert_eq!(file.notes, ["no ARG takes --build-arg TYPO"]);
    assert_eq!(with_args("FROM template://a/b:c", &[]).unwrap().stages[0].base, Base::Template("a/b:c".to_owned()));
}

#[test]
fn args_reach_run_as_they_are_until_an_env_takes_over() {
    let text = r#"ARG A="it's \$(x) \"`y`\"" B=<$FROM_IMAGE>${NONE:-"c  d"} odd-name=1"#;
    assert_eq!(printed(&format!("{text}\nRUN printenv A B")), "it's $(x) \"`y`\"\n<a  b>c  d\n");
    assert_eq!(actions("ARG A=1\nENV A=2\nRUN a"), [env(&[("A", "2")]), run(&[], "a")]);
}

#[test]
fn each_form_of_run_does_what_it_says() {
    let cases = [
        (r#"RUN ["printf", "%s|", "$A b", ""]"#, "$A b||"),
        ("RUN echo $0", "/bin/sh\n"),
        ("RUN [ -n x ] && echo test # no comment", "test\n"),
        ("RUN echo $(( 1 << 4 )) '<<A' \\\\\n", "16 <<A \\\n"),
        ("ARG A=1\nRUN <<EOF\necho $A\necho 2\nEOF", "1\n2\n"),
        ("ARG A=1\nRUN cat <<A && cat <<-'B'\n$A\nA\n\t$A\n\tB", "1\n$A\n"),
        ("RUN cat << EOF | \\\n tr a b\na\nEOF", "b\n"),
        ("SHELL [\"echo\", \"via\"]\nRUN a  $b", "via a  $b\n"),
    ];
    for (text, output) in cases {
        assert_eq!(printed(text), output, "{text}");
    }
}

#[test]
fn mounts_have_dockers_defaults() {
    let text = "ARG U=7\nRUN --mount=target=. --mount=type=bind,from=y,src=/a,dst=/b,rw --mount=type=tmpfs,dst=/t,size=2m \\\n\
                --mount=type=cache,target=/c/,uid=$U,sharing=locked --mount=type=secret,id=a \\\n\
                --mount=type=secret,id=b,env=B,required <<EOF\n#!/bin/cat\nEOF";
    let owned = |uid, mode| Ownership { uid, gid: 0, mode };
    let secret = |id: &str, variable: Option<&str>, is_required| MountKind::Secret {
        id: id.to_owned(),
        variable: variable.map(str::to_owned),
        is_required,
        ownership: owned(0, 0o400),
    };
    let expected = [
        (".", MountKind::Bind { from: None, source: ".".to_owned(), is_writable: false }),
        ("/b", MountKind::Bind { from: Some(image("y")), source: "/a".to_owned(), is_writable: true }),
        ("/t", MountKind::Tmpfs { bytes: Some(2 << 20) }),
        ("/c/", MountKind::Cache { id: "/c".to_owned(), seed: None, is_writable: true, ownership: owned(7, 0o755) }),
        ("/run/secrets/a", secret("a", None, false)),
        ("", secret("b", Some("B"), true)),
        ("/dev/pipes/script", MountKind::Script("#!/bin/cat\n".to_owned())),
    ];
    assert_eq!(actions(text)[0].mounts(), expected.map(|(target, kind)| Mount { target: target.to_owned(), kind }));
}

#[test]
fn copy_and_add_keep_their_sources_in_order() {
    assert_eq!(actions("ARG S=a U\nCOPY $S ${U:-*.py} ."), [Action::Copy(copy(&[path("a"), path("*.py")], "./"))]);
    assert_eq!(actions(r#"COPY --link ["a b", "/c d"]"#), [Action::Copy(copy(&[path("a b")], "/c d"))]);
    let url = Source::Url { url: "http://a.test/b".parse().unwrap(), checksum: None, unpack: false };
    let added = copy(&[Source::Path { pattern: "a".to_owned(), unpack: true }, url], "/b/");
    assert_eq!(
        actions("ENV U=7\nADD --chown=\"$U:g\" --chmod=755 a http://a.test/b /b")[1],
        Action::Copy(Copy { owner: Some("7:g".to_owned()), mode: Some(0o755), ..added })
    );
    let heredoc = |name: &str, text: &str| Source::Heredoc { name: name.to_owned(), text: text.to_owned() };
    assert_eq!(
        actions("ARG A=1\nCOPY <<a b <<\"c\" /d/\n'$A' \\$A\na\n$A\nc"),
        [Action::Copy(copy(&[heredoc("a", "'1' $A\n"), path("b"), heredoc("c", "$A\n")], "/d/"))]
    );
}

#[test]
fn only_the_stages_that_the_target_needs_are_built() {
    let text = "FROM a AS Tools\nFROM --platform=linux/arm64 b AS unused\nFROM c AS base\nFROM scratch\n\
                FROM base AS app\nCOPY --from=TOOLS a b\nCOPY --from=d/e:1 a b\nRUN --mount=from=3,target=/a b\nFROM unused";
    let file = Dockerfile::parse(text, &BTreeMap::new(), Some("App")).unwrap();
    assert_eq!(Vec::from_iter(file.stages.iter().map(|stage| stage.number)), [0, 2, 3, 4]);
    assert_eq!(Vec::from_iter(file.lineage().map(|stage| stage.number)), [4, 2]);
    assert_eq!(Vec::from_iter(file.images().cloned().map(Base::Image)), ["a", "c", "d/e:1"].map(image));
    assert_eq!(with_args(text, &[]).err().unwrap().line, 2);
    let refusal = Dockerfile::parse(text, &BTreeMap::new(), Some("typo")).err().unwrap();
    assert!(matches!(refusal.problem, Problem::NoTarget(_)));
}

#[test]
fn a_stage_inherits_from_the_stage_that_it_is_built_on() {
    let text = "FROM x AS a\nARG A=1\nONBUILD RUN b\nENTRYPOINT go\nHEALTHCHECK --interval=1m30s CMD [\"ok\"]\nVOLUME /v /w\n\
                FROM a\nRUN c";
    let (steps, State { config, .. }) = built(&with_args(text, &[]).unwrap());
    assert_eq!(steps, [run(&[("A", "1")], "b"), run(&[("A", "1")], "c")]);
    assert_eq!((config.entrypoint, config.volumes.len()), (["/bin/sh", "-c", "go"].map(str::to_owned).into(), 2));
    assert_eq!(config.health_check.unwrap().patience(), Duration::from_secs(270));
    let (_, reset) = built(&with_args(&format!("{text}\nENTRYPOINT []\nHEALTHCHECK NONE"), &[]).unwrap());
    assert_eq!((reset.config.entrypoint, reset.config.health_check), (Vec::new(), None));
}

#[test]
fn instructions_without_effect_share_one_note() {
    let file = with_args("FROM x\nEXPOSE 1\nLABEL a=b\nexpose 2", &[]).unwrap();
    assert_eq!(file.notes, ["no effect on a sandbox: EXPOSE, LABEL"]);
    assert_eq!(file.outlined_steps().count(), 0);
}

#[test]
fn refusals_name_the_line_and_the_cause() {
    let deep = format!("FROM x\nENV A={}", "${A:-".repeat(100_000));
    let doubling = format!("FROM x\nENV A=12345678\n{}", "ENV A=$A$A\n".repeat(64));
    let cases = [
        ("", "line 1: expected a FROM"),
        ("F\0R\0", "line 1: expected UTF-8"),
        ("RUN a\nFROM x", "line 1: expected FROM"),
        ("# escape=x", "line 1: expected escape="),
        ("FROM --platform=linux/arm64 x", "line 1: FROM --platform=linux/arm64 is not"),
        ("ARG B\nFROM $B", "line 2: expected an image"),
        ("FROM x AS a\nCOPY --from=a b c", "line 2: the stage a does not come before"),
        ("FROM x\nCOPY --from=$A b c", "line 2: a variable in from= is not"),
        ("FROM x\nCOPY --parents a b", "line 2: COPY --parents is not"),
        ("FROM x\nCOPY https://a.test/a b", "line 2: COPY of a URL is not"),
        ("FROM x\nADD https://a.test/a.git#v1 b", "line 2: ADD of a Git repository"),
        ("FROM x\nADD --checksum=md5:1 https://a.test/a b", "line 2: \"md5:1\" is not a digest"),
        ("FROM x\nRUN --mount=type=ssh b", "line 2: a mount of type ssh is not"),
        ("FROM x\nRUN --mount=type=cache b", "line 2: expected a mount's target"),
        ("FROM x\nRUN --mount=target=/a,typo=1 b", "line 2: the option typo"),
        ("FROM x\nHEALTHCHECK --interval=5 CMD a", "line 2: expected a time"),
        ("FROM x\nRUN a \\\n b\n && c", "line 4: \"&&\" is not an instruction"),
        ("FROM x\nRUN cat <<EOF\na\n EOF", "line 2: no line that is just EOF"),
        ("FROM x\nRUN []", "line 2: expected a program"),
        ("FROM x\nENV A", "line 2: expected NAME=VALUE"),
        ("FROM x\nENV A=b c", "line 2: expected NAME=VALUE"),
        ("FROM x\nENV A=\"b", "line 2: a closing \" is missing"),
        ("FROM x\nCOPY a", "line 2: expected at least one source"),
        ("FROM x\nCOPY --chmod=+x a b", "line 2: expected an octal mode"),
        ("FROM x\nARG A\nUSER ${A:?pass it}", "line 3: $A is not set: pass it"),
        (&deep, "line 2: expected variables that are nested"),
        (&doubling, "line 19: expected a value of at most"),
    ];
    for (text, start) in cases {
        let message = with_args(text, &[]).err().unwrap().to_string();
        assert!(message.starts_with(start), "{message:?} should start with {start:?}");
    }
}
