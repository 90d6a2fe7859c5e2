//! Shifter. It mounts only what the site allows, so ours are folders in the `/tmp` that it shares.

use super::{Carried, Environment, Grammar, Hook, Image, Runtime, Start};

pub struct Shifter;

const GRAMMAR: Grammar = Grammar {
    name: "Shifter",
    programs: "shifter",
    verbs: &[],
    with_value: "e=env env-file i=image m=module V=volume",
    switches: "E=clearenv entry entrypoint h=help v=verbose w=workdir",
    image: Image::InOption("image"),
    binds: "volume",
    bind_variables: "",
    bind_separator: ';',
};

impl Runtime for Shifter {
    fn grammar(&self) -> &'static Grammar {
        &GRAMMAR
    }

    fn carry_in(&self, start: &Start, hook: &Hook, host: &Environment) -> Carried {
        let (name, folder) = ("PYTHONPATH", &hook.folder);
        let given = start.values("env").filter_map(|it| it.strip_prefix("PYTHONPATH=")).last();
        let path = |own: Option<&str>| own.map_or(folder.clone(), |own| format!("{folder}:{own}"));
        let set = |(name, value): (&str, String)| format!("--env={name}={value}");
        let mut carried =
            Carried { options: hook.variables(folder).map(set).into(), ..Carried::default() };
        // An option would replace the image's own path, which the host's variable does not.
        match given.is_some() || start.has("clearenv") {
            true => carried.options.push(set((name, path(given)))),
            false => carried.variables.push((name.into(), path(host.get(name).map(|it| &**it)))),
        }
        carried
    }

    fn copy(&self, start: &Start, _: &[String], command: &[String]) -> Vec<String> {
        let options = start.options_without("entry entrypoint env env-file workdir");
        [&start.program, &options, &["--".to_owned()][..], command].concat()
    }
}
