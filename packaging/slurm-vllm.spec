# To rebuild against the installed Slurm, offline:  rpmbuild --rebuild slurm-vllm-*.src.rpm
#   --with rustup            cargo is on PATH, and not from a package
#   --define 'prebuilt DIR'  package the two built files in DIR, and compile nothing
%bcond_with rustup

# Slurm loads only a plugin that was built for its own release.
%global slurm %(sh %{_sourcedir}/slurm-release %{?prebuilt:%{prebuilt}/libspank_vllm.so} 2>/dev/null || echo 0 0)
%global slurm_release %(echo %{slurm} | cut -d' ' -f1)
%global slurm_soname %(echo %{slurm} | cut -d' ' -f2)
%global slurm_tag %(echo %{slurm_release} | tr -d .)
%global built %{?prebuilt}%{!?prebuilt:target/release}

# Cargo's release profile keeps no debug information.
%global debug_package %{nil}
%global _build_id_links none
%global __provides_exclude_from ^%{_libdir}/slurm/

Name:           slurm-vllm
Version:        0.1.0
Release:        %{?package_release}%{!?package_release:1}.sl%{slurm_tag}%{?dist}
Summary:        Run vLLM across the nodes of a Slurm job
# The first is the project's own; the others come with the crates in THIRD-PARTY.
License:        (MIT OR Apache-2.0) AND MIT AND Apache-2.0 AND BSD-3-Clause AND ISC AND Zlib
Source0:        %{name}-%{version}.tar.gz
Source1:        %{name}-%{version}-vendor.tar.gz
Source2:        slurm-release

%if %{without rustup}
BuildRequires:  cargo >= 1.89
%endif
BuildRequires:  clang-devel
BuildRequires:  gcc
BuildRequires:  make
BuildRequires:  python3
BuildRequires:  slurm-devel

%description
The slurm-vllm command spreads a vLLM server over the nodes and GPUs of a Slurm
job, behind one port. It works inside any allocation, without the plugin.

%package plugin
Summary:        Slurm plugin that adds the vLLM options to jobs
Requires:       %{name}%{?_isa} = %{version}
Requires:       libslurm.so.%{slurm_soname}()(64bit)

%description plugin
With this SPANK plugin for Slurm %{slurm_release}, an unchanged job script that runs
vllm serve becomes a service on several nodes. Installing activates nothing:
see admin.md in the documentation of slurm-vllm.

%prep
%if %{defined prebuilt}
%setup -q
%else
%setup -q -a 1
%endif

%build
# Fails, with the reason, where the release above could not be found.
sh packaging/slurm-release %{?prebuilt:%{prebuilt}/libspank_vllm.so}
%if %{undefined prebuilt}
export CARGO_HOME=$PWD/cargo-home
cargo build --release --frozen
%endif
python3 scripts/licences --notices >THIRD-PARTY

%install
make install DESTDIR=%{buildroot} PREFIX=%{_prefix} PLUGIN_DIR=%{_libdir}/slurm \
    SLURM_VLLM_BUILD=%{built}
strip %{buildroot}%{_bindir}/slurm-vllm %{buildroot}%{_libdir}/slurm/spank_vllm.so
gzip -9nr %{buildroot}%{_mandir}
install -d %{buildroot}%{_sysconfdir}/%{name}

%check
%{buildroot}%{_bindir}/slurm-vllm plan --cluster 2x8 --tp 2 --instances 8 -- vllm serve org/name

%files
%license LICENSE-APACHE LICENSE-MIT THIRD-PARTY
%doc docs/*.md
%dir %{_sysconfdir}/%{name}
%{_bindir}/slurm-vllm
%dir %{_datadir}/%{name}
%{_datadir}/%{name}/site.toml
%{_datadir}/bash-completion/completions/slurm-vllm
%{_datadir}/fish/vendor_completions.d/slurm-vllm.fish
%{_datadir}/zsh/site-functions/_slurm-vllm
%{_mandir}/man1/slurm-vllm*.1*

%files plugin
%{_libdir}/slurm/spank_vllm.so
%{_datadir}/%{name}/10-vllm.conf
%{_mandir}/man7/slurm-vllm-options.7*

%changelog
* Fri Dec 25 2026 The slurm-vllm maintainers <maintainers@slurm-vllm.invalid> - 0.1.0-1
- First release.
