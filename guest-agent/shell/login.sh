# shellcheck shell=bash disable=SC1090,SC1091
# Bash reads this in place of its login files. It reads them in the same order, and between them puts back the PATH that
# the shell was started with if /etc/profile has reset it.

if [[ $- == *i* ]]; then
    set +o posix
    shopt -u inherit_errexit 2>/dev/null
    if [[ ${HISTFILE-} == ~/.sh_history ]]; then HISTFILE=~/.bash_history; fi
    if [[ ${AENV_HOOK+set} ]]; then ENV=$AENV_HOOK; else unset ENV; fi
elif [[ ${AENV_HOOK+set} ]]; then
    BASH_ENV=$AENV_HOOK
else
    unset BASH_ENV
fi
unset AENV_HOOK

aenv_path=$PATH
if [[ -r /etc/profile ]]; then . /etc/profile; fi

# The first PATH takes the place of the distribution's folders. What scripts put before or after those stays there.
if [[ :${PATH-}: != *:"$aenv_path":* ]]; then
    aenv_rest=${PATH-}: aenv_before='' aenv_after='' aenv_passed=''
    while [[ $aenv_rest ]]; do
        aenv_folder=${aenv_rest%%:*} aenv_rest=${aenv_rest#*:}
        case $aenv_folder in
        '') ;;
        /bin | /sbin | /usr/bin | /usr/sbin | /usr/games | /usr/local/bin | /usr/local/sbin | /usr/local/games)
            aenv_passed=yes
            ;;
        *) if [[ $aenv_passed ]]; then aenv_after+=:$aenv_folder; else aenv_before+=$aenv_folder:; fi ;;
        esac
    done
    export PATH=$aenv_before$aenv_path$aenv_after
fi
unset aenv_path aenv_rest aenv_before aenv_after aenv_passed aenv_folder

if [[ -r ~/.bash_profile ]]; then
    . ~/.bash_profile
elif [[ -r ~/.bash_login ]]; then
    . ~/.bash_login
elif [[ -r ~/.profile ]]; then
    . ~/.profile
fi
if [[ $- != *i* && -r ${BASH_ENV-} ]]; then . "$BASH_ENV"; fi
