use super::*;

fn with_args(text: &str, args: &[(&str, &str)]) -> Result<Dockerfile, Refusal> {
    parse(text, &args.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect())
}

/// Parses `text`, which starts on line 2 of the Dockerfile.
fn actions(text: &str) -> Vec<Action> {
    with_args(&format!("FROM x\n{text}"), &[]).unwrap().steps.into_iter().map(|(_, action)| action).collect()
}

fn run(exports: &str, script: &str) -> Action {
    let command = format!("{exports}exec /bin/sh -c {}", value::quote(script));
    Action::Run { command, written: script.lines().next().unwrap().to_owned() }
}

fn env(pairs: &[(&str, &str)]) -> Action {
    Action::Env(pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect())
}

fn copy(pattern: &str, path: &str) -> Action {
    let source = Source::Context { pattern: pattern.to_owned(), unpack: false };
    Action::Copy(source, Target { path: path.to_owned(), ..Target::default() })
}

/// Returns what the last step prints in a real shell, in an image whose only variable is `FROM_IMAGE`.
fn printed(text: &str) -> String {
    let Some(Action::Run { command, .. }) = actions(text).pop() else { panic!("the last step is no RUN") };
    let done = std::process::Command::new("bash").env("FROM_IMAGE", "a  b").args(["-c", &command]).output().unwrap();
    assert!(done.status.success(), "{command}: {done:?}");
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
        let read: Vec<Action> = with_args(&text, &[]).unwrap().steps.into_iter().map(|step| step.1).collect();
        assert_eq!(
            read,
            [env(&[("A", "1"), ("B", "2")]), run("", "a && b"), run("", "cat <<EOF\n# kept\n\nEOF")],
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
            ("C", r#"\$z "\"#),
            ("D", r#""\$\n"#),
            ("E", ""),
            ("F", "a=b"),
            ("G", r"\$"),
            ("H", "é#")
        ])]
    );
    assert_eq!(actions("ENV A   two  \"old\" words=1"), [env(&[("A", "two  old words=1")])]);
    let windows = with_args("# escape=`\nFROM x\nENV A=c:\\dir` b", &[]).unwrap();
    assert_eq!(windows.steps, [(3, env(&[("A", r"c:\dir b")]))]);
}

#[test]
fn only_the_images_variables_are_left_to_the_node() {
    assert_eq!(
        actions("ARG V=1$\nENV A=$V\nENV A=2 B=$A PATH=/$V:$PATH\nWORKDIR ${HOME:-/$A}x\nUSER ${B:+u}$PATH"),
        [
            env(&[("A", r"1\$")]),
            env(&[("A", "2"), ("B", r"1\$"), ("PATH", r"/1\$:${PATH}")]),
            Action::Workdir("${HOME:-/2}x".to_owned()),
            Action::User("u${PATH}".to_owned()),
        ]
    );
}

#[test]
fn operators_work_on_known_values() {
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
    let read = with_args(text, &[("GIVEN", "yes"), ("TYPO", "1"), ("no_proxy", "n")]).unwrap();
    assert_eq!(read.base, Base::Image("x:1".to_owned()));
    assert_eq!(read.steps, [(4, run("export GIVEN=yes TAG=1 TARGETARCH=amd64 no_proxy=n; ", "a"))]);
    assert_eq!(read.notes, ["no ARG takes --build-arg TYPO"]);
    assert_eq!(with_args("FROM template://a/b:c", &[]).unwrap().base, Base::Template("a/b:c".to_owned()));
}

#[test]
fn args_reach_run_as_they_are_until_an_env_takes_over() {
    let text = r#"ARG A="it's \$(x) \"`y`\"" B=<$FROM_IMAGE>${NONE:-"c  d"} odd-name=1"#;
    assert_eq!(printed(&format!("{text}\nRUN printenv A B")), "it's $(x) \"`y`\"\n<a  b>c  d\n");
    assert_eq!(actions("ARG A=1\nENV A=2\nRUN a"), [env(&[("A", "2")]), run("", "a")]);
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
        ("RUN <<EOF\n#!/bin/cat\nit's\nEOF", "#!/bin/cat\nit's\n"),
        ("SHELL [\"echo\", \"via\"]\nRUN a  $b", "via a  $b\n"),
    ];
    for (text, output) in cases {
        assert_eq!(printed(text), output, "{text}");
    }
}

#[test]
fn copy_makes_a_step_of_each_source() {
    assert_eq!(actions("ARG S=a U\nCOPY $S ${U:-*.py} ."), [copy("a", "./"), copy("*.py", "./")]);
    assert_eq!(actions(r#"COPY --link ["a b", "$HOME/c d"]"#), [copy("a b", "${HOME}/c d")]);
    let target = Target { path: "/b".to_owned(), owner: "7:g".to_owned(), mode: "0755".to_owned() };
    assert_eq!(
        actions("ENV U=7\nADD --chown=\"$U:g\" --chmod=755 a /b")[1],
        Action::Copy(Source::Context { pattern: "a".to_owned(), unpack: true }, target)
    );
    let heredoc = |name: &str, text: &str| {
        let source = Source::Heredoc { name: name.to_owned(), text: text.to_owned() };
        Action::Copy(source, Target { path: "/d/".to_owned(), ..Target::default() })
    };
    assert_eq!(
        actions("ARG A=1\nCOPY <<a b <<\"c\" /d/\n'$A' \\$A\na\n$A\nc"),
        [heredoc("a", "'1' $A\n"), copy("b", "/d/"), heredoc("c", "$A\n")]
    );
}

#[test]
fn instructions_without_effect_share_one_note() {
    let read = with_args("FROM x\nEXPOSE 1\nLABEL a=\"b\nexpose 2\nHEALTHCHECK --retries=1 CMD a", &[]).unwrap();
    assert_eq!(read.notes, ["no effect on a sandbox: EXPOSE, HEALTHCHECK, LABEL"]);
    assert!(read.steps.is_empty());
}

#[test]
fn refusals_name_the_line_and_the_cause() {
    let deep = format!("FROM x\nENV A={}", "${A:-".repeat(100_000));
    let cases = [
        ("", "line 1: expected a FROM"),
        ("F\0R\0", "line 1: expected UTF-8"),
        ("RUN a\nFROM x", "line 1: expected FROM"),
        ("# escape=x", "line 1: expected escape="),
        ("FROM scratch", "line 1: FROM scratch is not"),
        ("FROM --platform=linux/arm64 x", "line 1: FROM --platform=linux/arm64 is not"),
        ("ARG B\nFROM $B", "line 2: expected an image"),
        ("FROM x\nRUN a \\\n b\n\nFROM y", "line 5: a second FROM"),
        ("FROM x\nCOPY --from=y a b", "line 2: COPY --from is not"),
        ("FROM x\nADD https://example.org/a b", "line 2: ADD of a URL is not"),
        ("FROM x\nRUN --mount=type=cache,target=/a b", "line 2: RUN --mount is not"),
        ("FROM x\nRUN a\n && b", "line 3: \"&&\" is not an instruction"),
        ("FROM x\nRUN cat <<EOF\na\n EOF", "line 2: no line that is just EOF"),
        ("FROM x\nRUN []", "line 2: expected a program"),
        ("FROM x\nENV A", "line 2: expected NAME=VALUE"),
        ("FROM x\nENV A=b c", "line 2: expected NAME=VALUE"),
        ("FROM x\nENV A=\"b", "line 2: a closing \" is missing"),
        ("FROM x\nENV A=\\\\$B", "line 2: $B is needed"),
        ("FROM x\nCOPY $HOME b", "line 2: $HOME is needed"),
        ("FROM x\nCOPY a", "line 2: expected at least one source"),
        ("FROM x\nCOPY --chmod=+x a b", "line 2: expected an octal mode"),
        ("FROM x\nARG A\nUSER ${A:?pass it}", "line 3: $A is not set: pass it"),
        ("FROM x\nARG OLD=$PATH\nENV PATH=/", "line 3: this changes $PATH"),
        (&deep, "line 2: expected variables that are nested"),
    ];
    for (text, start) in cases {
        let message = with_args(text, &[]).unwrap_err().to_string();
        assert!(message.starts_with(start), "{message:?} should start with {start:?}");
    }
}
